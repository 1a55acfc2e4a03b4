"""Checking plain values against a class: its constructor's arguments are the schema."""

import contextlib
import importlib
import inspect
import types
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

from asr.errors import UserError, suggestion

REQUIRED = inspect.Parameter.empty
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


class Field(NamedTuple):
    kind: Any
    default: Any


def import_class(section: str, target: object) -> type:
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
    """The named arguments of the constructor and, where it takes **keywords, those of its parents'."""
    fields: dict[str, Field] = {}
    for owner in cls.__mro__[:-1]:
        if "__init__" not in vars(owner):
            continue
        _, *parameters = inspect.signature(vars(owner)["__init__"]).parameters.values()
        try:
            hints = typing.get_type_hints(owner if hasattr(owner, "__dataclass_fields__") else vars(owner)["__init__"])
        except NameError:  # names imported for type checkers only; the defaults then give the types
            hints = {}
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                implied = type(parameter.default) if type(parameter.default) in (bool, float, str) else Any
                fields.setdefault(parameter.name, Field(hints.get(parameter.name, implied), parameter.default))
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            break
    return fields


def checked(section: str, given: object, fields: Mapping[str, Field], fill: bool = True) -> dict[str, Any]:
    """`given` with each value of the right type and, with `fill`, the defaults of the rest."""
    prefix = f"{section}." if section else ""
    if not isinstance(given, dict):
        raise UserError(f"{section}={given} is not allowed: {section} is a section, so set {prefix}KEY=VALUE")
    for key in given:
        if key not in fields:
            hint = suggestion(f"{prefix}{key}", (prefix + name for name in fields))
            raise UnknownKey(f"{prefix}{key}", hint, list(fields))
    values = {}
    for key, field in fields.items():
        if key not in given and not fill:
            continue
        if (value := given.get(key, field.default)) is REQUIRED or value == "???":
            raise UserError(f"{prefix}{key} has no value: add {prefix}{key}=VALUE")
        try:
            values[key] = _convert(value, field.kind) if key in given else value
        except TypeError:
            raise UserError(f"{prefix}{key}={value} is not allowed: it must be {_describe(field.kind)}") from None
    return values


class UnknownKey(UserError):
    def __init__(self, key: str, hint: str, known: list[str]) -> None:
        super().__init__(f"there is no setting '{key}'.{hint or ' The keys there are ' + ', '.join(known) + '.'}")
        self.key, self.known = key, known


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            try:
                return _convert(value, option)
            except TypeError:
                continue
    elif origin is tuple:
        if isinstance(value, list | tuple):
            kinds = arguments[:1] * len(value) if ... in arguments else arguments or (Any,) * len(value)
            if len(kinds) == len(value):
                return tuple(map(_convert, value, kinds))
    elif (kind is float and type(value) is int) or (kind in (int, float) and isinstance(value, str)):
        with contextlib.suppress(ValueError):  # YAML reads a bare inf, and any quoted number, as text
            return kind(value)
    elif not isinstance(origin, type) or origin is Any or type(value) is origin:
        return value
    raise TypeError


def _describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(filter(None, map(_describe, arguments)))
    if origin is tuple and arguments:
        count = "" if ... in arguments else f" of length {len(arguments)}"
        return f"a list{count} in square brackets, each item {_describe(arguments[0])}"
    return _NAMES.get(kind, "a section of keys" if origin is dict else "")
