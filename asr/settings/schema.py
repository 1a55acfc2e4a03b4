"""Checks plain values against a class. The arguments of its constructor are the schema."""

import contextlib
import importlib
import inspect
import re
import types
import typing
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import yaml

from asr.errors import UserError, suggestion

REQUIRED = inspect.Parameter.empty
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
_UNIONS = (types.UnionType, typing.Union)
# A Google-style section of a docstring, and one entry in it with its further, deeper lines.
_DOCSTRING_SECTION = re.compile(r"^(?:Attributes|Args):\n((?:(?: +.*)?\n)+)", re.MULTILINE)
_DOCSTRING_ENTRY = re.compile(r"^ {4}(\w+)(?: \(.*?\))?:(.*(?:\n {5,}.*)*)", re.MULTILINE)


class Field(NamedTuple):
    """One key of the settings. Its default is `REQUIRED` if it has none."""

    kind: Any
    default: Any
    description: str = ""


class UnknownKey(UserError):
    """The settings hold a key that their class does not have."""

    def __init__(self, key: str, hint: str, known: list[str]) -> None:
        super().__init__(f"there is no setting '{key}'.{hint or ' The keys there are ' + ', '.join(known) + '.'}")
        self.key = key
        self.known = known


def import_class(section: str, target: object) -> type:
    """Import the class that a section's `_target_` names."""
    module, _, name = str(target).rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"{section}._target_={target} cannot be imported ({error}). Give package.module.Class."
        ) from None
    if not isinstance(found, type):
        raise UserError(f"{section}._target_={target} is not a class. Give package.module.Class.")
    return found


def fields_of(cls: type) -> dict[str, Field]:
    """Return the named arguments of a class's constructor and, where it takes **keywords, those of its parents."""
    descriptions = _descriptions(cls)
    fields: dict[str, Field] = {}
    for owner in cls.__mro__[:-1]:
        constructor = vars(owner).get("__init__")
        if constructor is None:
            continue
        _, *parameters = inspect.signature(constructor).parameters.values()
        try:
            hints = typing.get_type_hints(owner if hasattr(owner, "__dataclass_fields__") else constructor)
        except NameError:  # the annotations use names that only type checkers import, so the defaults give the types
            hints = {}
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                implied = type(parameter.default) if type(parameter.default) in (bool, float, str) else Any
                kind = hints.get(parameter.name, implied)
                fields.setdefault(parameter.name, Field(kind, parameter.default, descriptions.get(parameter.name, "")))
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            break
    return fields


def _descriptions(cls: type) -> dict[str, str]:
    """Return the entries under `Attributes:` and `Args:` in the docstrings of a class and of its parents."""
    found: dict[str, str] = {}
    for owner in reversed(cls.__mro__):
        for docstring in owner.__doc__, owner.__init__.__doc__:  # type: ignore[misc]
            for section in _DOCSTRING_SECTION.findall(inspect.cleandoc(docstring or "") + "\n"):
                found |= {name: " ".join(text.split()) for name, text in _DOCSTRING_ENTRY.findall(section)}
    return found


def check_names(section: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raise `UnknownKey` for the first of a section's given keys that is not known."""
    prefix = f"{section}." if section else ""
    for key in given:
        if key not in known:
            hint = suggestion(f"{prefix}{key}", (prefix + name for name in known))
            raise UnknownKey(f"{prefix}{key}", hint, list(known))


def checked(section: str, given: object, fields: Mapping[str, Field], fill: bool = True) -> dict[str, Any]:
    """Return the given values, each converted to its field's type. With `fill`, missing keys get their defaults."""
    prefix = f"{section}." if section else ""
    if not isinstance(given, dict):
        raise UserError(f"{section}={given} is not allowed: {section} is a section, so set {prefix}KEY=VALUE")
    check_names(section, given, fields)
    values = {}
    for key, field in fields.items():
        if key not in given and not fill:
            continue
        value = given.get(key, field.default)
        if value is REQUIRED or value == "???":
            raise UserError(f"{prefix}{key} has no value: add {prefix}{key}=VALUE")
        try:
            values[key] = _convert_or_reread(value, field.kind) if key in given else value
        except TypeError:
            raise UserError(f"{prefix}{key}={value} is not allowed: it must be {describe_type(field.kind)}") from None
    return values


def _convert_or_reread(value: Any, kind: Any) -> Any:
    """Convert a value. Where the field takes no text, text is read as YAML, so that `no` means false there alone."""
    try:
        return _convert(value, kind)
    except TypeError:
        if isinstance(value, str):
            with contextlib.suppress(yaml.YAMLError, ValueError):
                return _convert(yaml.safe_load(value) if value.strip() else value, kind)
        raise


def _convert(value: Any, kind: Any) -> Any:
    """Return the value as the type `kind`. Raises `TypeError` if it is of another type."""
    origin = typing.get_origin(kind) or kind
    arguments = typing.get_args(kind)
    if origin in _UNIONS:
        for option in arguments:
            with contextlib.suppress(TypeError):
                return _convert(value, option)
    elif origin is tuple:
        if isinstance(value, list | tuple):
            kinds = arguments[:1] * len(value) if ... in arguments else arguments or (Any,) * len(value)
            if len(kinds) == len(value):
                return tuple(map(_convert_or_reread, value, kinds))
    elif (kind is float and type(value) is int) or (kind in (int, float) and isinstance(value, str)):
        with contextlib.suppress(ValueError):  # YAML reads a bare inf, and any quoted number, as text
            return kind(value)
    elif not isinstance(origin, type) or origin is Any or type(value) is origin:
        return value
    raise TypeError


def describe_type(kind: Any) -> str:
    """Return a key's type in plain words, such as "a whole number or null"."""
    origin = typing.get_origin(kind) or kind
    arguments = typing.get_args(kind)
    if origin in _UNIONS:
        return " or ".join(filter(None, map(describe_type, arguments)))
    if origin is tuple and arguments:
        count = "" if ... in arguments else f" of length {len(arguments)}"
        return f"a list{count} in square brackets, each item {describe_type(arguments[0])}"
    return _TYPE_NAMES.get(kind, "a section of keys" if origin is dict else "")
