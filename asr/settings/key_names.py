"""Finds mistyped keys, and the keys that were probably meant."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from asr.errors import UserError, suggestion
from asr.settings.keys import flatten
from asr.settings.schema import UnknownKey, check_names
from asr.settings.sections import FIXED_SECTIONS, PLUGGABLE_SECTIONS, SECTIONS, TOP_FIELDS, section_fields


def section_keys(tree: dict[str, Any], section: str) -> list[str] | None:
    """Return the keys that a section of these settings can have, or None if no class is named for it."""
    given = tree.get(section, {})
    if not isinstance(given, dict):
        return None
    target = given.get("_target_")
    if target not in (None, "???") and (section in PLUGGABLE_SECTIONS or section == "features"):
        return list(section_fields(section, target))
    return list(section_fields(section)) if section in FIXED_SECTIONS else None


def check_key_names(tree: dict[str, Any], sections: Collection[str]) -> None:
    """Refuse an unknown key at the top of the settings or in one of `sections`. Only their classes are imported."""
    with suggesting_other_sections(tree):
        check_names("", tree, [*TOP_FIELDS, *SECTIONS])
        for section in SECTIONS:
            known = section_keys(tree, section) if section in sections else None
            if known is not None:
                check_names(section, [key for key in tree.get(section, {}) if key != "_target_"], known)


@contextmanager
def suggesting_other_sections(tree: dict[str, Any]) -> Iterator[None]:
    """Improve the error for a key whose name is right and whose section is wrong, as lr or train.lr for optim.lr."""
    try:
        yield
    except UnknownKey as error:
        name = error.key.rpartition(".")[2]
        homes = [key for key in _keys_at_hand(tree) if key.rpartition(".")[2] == name and key != error.key]
        if homes and not error.key.startswith("optim.groups."):
            raise UnknownKey(error.key, suggestion(homes[0], homes), error.known) from None
        raise


def _keys_at_hand(tree: dict[str, Any]) -> list[str]:
    """Return the keys that are set, and all keys of the encoder, whose file may list none."""
    keys = list(flatten(tree))
    with suppress(UserError):
        keys += [f"encoder.{key}" for key in section_keys(tree, "encoder") or []]
    return keys


def has_streaming_encoder(tree: dict[str, Any]) -> bool:
    """Return whether settings that are not checked yet name an encoder that can stream."""
    return "chunk" in (section_keys(tree, "encoder") or ())
