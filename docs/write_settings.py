"""Writes the reference part of settings.md from the settings' classes and the files in conf/."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from asr.settings import sections
from asr.settings.schema import REQUIRED, Field, describe_type, import_class

PAGE = Path(__file__).with_name("settings.md")
CONF = Path(__file__).parents[1] / "conf"
MARKER = "<!-- docs/write_settings.py writes everything below this line. -->\n"
SECTION_ORDER = (
    "corpus", "features", "augment", "units", "lang", "lm", "model", "encoder", "loss", "optim", "schedule", "train",
    "parallel", "kernels", "log", "decode",
)  # fmt: skip


def choices(section: str) -> dict[str, dict[str, Any]]:
    """Return the values of each file in a section's group, with those of the files that it builds on."""

    def load(name: str) -> dict[str, Any]:
        values = yaml.safe_load((CONF / section / f"{name}.yaml").read_text()) or {}
        bases = [base for base in values.pop("defaults", []) if isinstance(base, str) and base != "_self_"]
        return {key: value for base in bases for key, value in load(base).items()} | values

    return {path.stem: load(path.stem) for path in sorted((CONF / section).glob("*.yaml"))}


def classes(section: str) -> dict[str | None, dict[str, Field]]:
    """Return the keys of each class that a section can have, by its `_target_`. A fixed section has only None."""
    if section in sections.FIXED_SECTIONS:
        return {None: sections.section_fields(section)}
    targets = dict.fromkeys(values["_target_"] for values in choices(section).values() if "_target_" in values)
    by_target = {target: sections.section_fields(section, target) for target in targets}
    if section == "optim":
        return {target: fields | {"lr_scale": sections.LR_SCALE_FIELD} for target, fields in by_target.items()}
    return by_target


def reference() -> str:
    """Return the Markdown that lists every key with its type, its default and its meaning."""
    assert set(SECTION_ORDER) == set(sections.SECTIONS), "SECTION_ORDER must list every section"
    lines = ["", "## General", "", *_table("", sections.TOP_FIELDS)]
    for section in SECTION_ORDER:
        lines += ["", f"## `{section}`", *_choices_table(section), *_key_tables(section)]
    return "\n".join(lines) + "\n"


def _choices_table(section: str) -> Iterator[str]:
    if not choices(section):
        return
    yield from ("", "| Choice | What it sets |", "|---|---|")
    for name, values in choices(section).items():
        settings = [f"`{key}={_shown(value)}`" for key, value in values.items() if key != "_target_"]
        of_class = [f"`{values['_target_'].rpartition('.')[2]}`"] if "_target_" in values else []
        yield f"| `{section}={name}` | {', '.join(of_class + settings) or 'The defaults'} |"


def _key_tables(section: str) -> Iterator[str]:
    """Yield a table of the keys that are alike in all of a section's classes, then one for each class."""
    by_target = classes(section)
    first = next(iter(by_target.values()))
    common = {key: field for key, field in first.items() if all(own.get(key) == field for own in by_target.values())}
    yield from ("", *_table(f"{section}.", common))
    for target, fields in by_target.items():
        if target is None:
            continue
        summary = (import_class(section, target).__doc__ or "").split("\n\n")[0]
        yield from ("", f"### `{target}`", "", " ".join(summary.split()))
        own = {key: field for key, field in fields.items() if key not in common}
        if own:
            yield from ("", *_table(f"{section}.", own))


def _table(prefix: str, fields: Mapping[str, Field]) -> Iterator[str]:
    yield from ("| Key | Type | Default | Meaning |", "|---|---|---|---|")
    for key, field in fields.items():
        default = "required" if field.default is REQUIRED else f"`{_shown(field.default)}`"
        kind = re.sub(r"\ba | in square brackets.*", "", describe_type(field.kind))
        meaning = field.description.replace("|", r"\|")
        yield f"| `{prefix}{key}` | {kind} | {default} | {meaning} |"


def _shown(value: Any) -> str:
    """Return a value as it is typed in an override."""
    if isinstance(value, str) and value:
        return value
    if dataclasses.is_dataclass(value):
        return type(value).__name__
    return json.dumps(value, separators=(",", ":")).replace("Infinity", "inf")


def page() -> str:
    """Return the whole of settings.md: its present introduction, and a fresh reference."""
    introduction = PAGE.read_text().partition(MARKER)[0]
    return introduction + MARKER + reference()


if __name__ == "__main__":
    PAGE.write_text(page())
