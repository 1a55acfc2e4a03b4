"""Parses command-line overrides. `asr run`, its sweeps, `asr transcribe` and `asr export` all use this one parser.

Values follow Hydra's grammar, with two additions: paths need no quotes, and YAML's spellings are accepted too.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from asr.errors import UserError
from asr.settings.keys import LR_SCALE

MOST_SWEPT_VALUES = 10_000

_OVERRIDE = re.compile(r"(?P<prefix>\+*|~)(?P<key>[^\s=~+]+)(=(?P<text>.*))?", re.DOTALL)
# Hydra's grammar refuses brackets, '=' and accents without a second layer of quotes. These keys need none.
_TEXT_KEYS = re.compile(
    r"exp_dir|cache_dir|lang\.lexicon|lm\.(arpa|corpus|text|rescore_arpa)"
    r"|corpus\.(root|train|dev|test|url|\w*sha256|\w+_column)"
    r"|train\.init_from|optim\.groups\.\w+\.match|hydra\.(run|sweep)\.dir"
)
_QUOTED = re.compile(r"(['\"]).*\1", re.DOTALL)

_NEVER_SWEPT = ("exp_dir", "cache_dir", "hydra.searchpath", "hydra.run.dir", "hydra.sweep.dir")
_PATH_PREFIXES = ("corpus.", "lang.", "lm.", "train.init_from")
_SWEEP_FUNCTION = re.compile(r"(choice|range|glob|interval|sort|shuffle|tag|int|float|str|bool)\(.*\)", re.DOTALL)
# A quoted text, an escaped character, or any other character. A quote opens only at the start of an element, so that
# an apostrophe in a path is no quote.
_TOKEN = re.compile(r"""(?<![^,\[({:\s])('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|\\.|.""", re.DOTALL)


@dataclass(frozen=True)
class Override:
    """One KEY=VALUE of a command line. Hydra's prefixes + and ++ are accepted, and make no difference.

    Attributes:
        key: A dotted key such as optim.lr, or the name of a group such as optim.
        text: The value as it was typed. It is None for ~KEY, which removes the key so that its default holds.
    """

    key: str
    text: str | None

    @classmethod
    def parse(cls, argument: str) -> "Override":
        match = _OVERRIDE.fullmatch(argument)
        if not match or not all(match["key"].split(".")) or (match["text"] is None and match["prefix"] != "~"):
            raise UserError(f"'{argument}' is not an override: write KEY=VALUE, without spaces around the '='")
        if match["text"] == "":
            raise UserError(f"{argument} has no value: write {match['key']}=VALUE")
        return cls(match["key"], None if match["prefix"] == "~" else match["text"])

    def __str__(self) -> str:
        return f"~{self.key}" if self.text is None else f"{self.key}={self.text}"

    @property
    def is_verbatim(self) -> bool:
        """Whether the value is a path or a pattern that is taken exactly as it was typed."""
        if self.text is None or self.text == "null" or _QUOTED.fullmatch(self.text):
            return False
        return bool(_TEXT_KEYS.fullmatch(self.key))

    def value(self) -> Any:
        """Return the value as plain data. Raises `UserError` if it cannot be read, or gives several values."""
        if self.text is None or self.is_verbatim:
            return self.text
        try:
            parsed = OverridesParser.create().parse_override(f"key={self.text}")
        except HydraException:
            return self._value_outside_hydras_grammar(self.text)
        if parsed.is_sweep_override():
            raise UserError(f"{self} gives several values. Give one, or write a list as [1,2].")
        return parsed.value()

    def _value_outside_hydras_grammar(self, text: str) -> Any:
        if _TEXT_KEYS.fullmatch(self.key):
            return text[1:-1]  # a quoted path with a quote inside
        with contextlib.suppress(yaml.YAMLError, ValueError):
            value = yaml.safe_load(text)
            if text == "~" or isinstance(value, list):  # YAML's null, or a list such as [1,2,]
                return value
        raise UserError(f"{self} cannot be read. Write a list as [1,2], and quote text twice: \"{self.key}='…'\"")


def parse_overrides(arguments: Iterable[str]) -> list[Override]:
    """Parse the overrides of a command line. Of several for the same key, the last one counts."""
    return list({override.key: override for override in map(Override.parse, arguments)}.values())


def key_of(argument: str) -> str:
    """Return the key of an override without checking the rest, for sorting the words of a command line."""
    return argument.partition("=")[0].lstrip("+~")


def swept_values(override: Override, choices_of: Callable[[str], Sequence[str]]) -> list[Override]:
    """Return one override for each value that a sweep gives this key, as in seed=1,2 or seed=range(1,3).

    `choices_of` returns the choices of a group, which glob() selects from.
    """
    if override.text is None or _is_one_path(override.key, override.text):
        return [override]
    texts = _split_at_commas(override.text)
    if len(texts) == 1 and _SWEEP_FUNCTION.fullmatch(override.text):
        texts = _evaluate_function(override.key, override.text, choices_of)
    if not texts or not all(texts):
        fault = "an empty value" if texts else "no value"
        raise UserError(f"{override} has {fault}. Write {override.key}=A,B without spaces.")
    return [Override(override.key, text) for text in texts]


def is_swept(override: Override) -> bool:
    """Return whether an override lists several values, or has a function such as range() or interval() give them."""
    if override.text is None or _is_one_path(override.key, override.text):
        return False
    return len(_split_at_commas(override.text)) > 1 or _SWEEP_FUNCTION.fullmatch(override.text) is not None


def _is_one_path(key: str, text: str) -> bool:
    """Return whether any commas in a value are part of a path. The names of runs' folders hold commas."""
    return key in _NEVER_SWEPT or (key.startswith(_PATH_PREFIXES) and os.path.exists(os.path.expanduser(text)))


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes. Hydra's parser would refuse paths with accents or '='."""
    values = [""]
    depth = 0
    for token in (match[0] for match in _TOKEN.finditer(text)):
        if token in ("(", "[", "{"):
            depth += 1
        elif token in (")", "]", "}"):
            depth -= 1
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values] if len(values) > 1 else values


def _evaluate_function(key: str, text: str, choices_of: Callable[[str], Sequence[str]]) -> list[str]:
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        raise UserError(f"{key}={text} cannot be read: {str(error).splitlines()[0]}") from None
    if not parsed.is_sweep_override():
        return [text]
    if parsed.is_interval_sweep():
        raise UserError(f"{key}={text} is continuous. List the values, use range(), or add hydra/sweeper=optuna.")
    if text.startswith("glob("):
        return list(parsed.value().filter(list(choices_of(key))))  # type: ignore[union-attr]
    return list(itertools.islice(parsed.sweep_string_iterator(), MOST_SWEPT_VALUES + 1))


def lr_scale_among(changes: Iterable[Override]) -> float:
    """Return the last value that these overrides give to `optim.lr_scale`, or 1 if they give none."""
    factors = [change.value() for change in changes if change.key == LR_SCALE and change.text is not None]
    return factors[-1] if factors and factors[-1] else 1.0
