"""The error for wrong input, and the checks that raise it."""

import difflib
import errno
import importlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class UserError(ValueError):
    """The user's input is wrong. The command prints the message alone and exits with 2."""


class TrainingDiverged(UserError):
    """The model's gradients or outputs are no longer finite."""


class SettingError(UserError):
    """One setting has a value that is not allowed. The code that builds its section adds the section's name."""

    def __init__(self, name: str, value: object, expected: str) -> None:
        super().__init__(f"{name}={value} is not allowed: it must be {expected}")


@contextmanager
def explaining_full_disk(path: object = None) -> Iterator[None]:
    """Turn a failure to write for lack of space into an `OSError` that names the file and says how to go on."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides it behind its own
        if not isinstance(cause, OSError) or cause.errno not in _NO_ROOM:
            raise
        raise OSError(
            f"the disk has no room for {path or cause.filename or 'a file of this run'} ({cause.strerror}). Files "
            "written before, checkpoints included, are whole. Free some space, and run the same command again."
        ) from None


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that one of the package's extras installs, or say that `purpose` needs that extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs the package {error.name}. Install it with `pip install -e '.[{extra}]'` in asr's folder."
        ) from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the known word that is closest to `word`, or "" if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.65)
    return f" Did you mean '{close[0]}'?" if close else ""


def some(names: Sequence[object], limit: int = 5) -> str:
    """Return the first `limit` names for a message, followed by the number of those that are left out."""
    shown = ", ".join(map(str, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def check_range(
    name: str, value: float | None, low: float, high: float = math.inf, *, above: bool = False, below: bool = False
) -> None:
    """Raise `SettingError` unless `value` is None, or is finite and lies between `low` and `high`.

    Both ends are allowed, except that `above` excludes `low` and `below` excludes `high`.
    """
    if value is None:
        return
    high_enough = value > low if above else value >= low
    low_enough = value < high if below else value <= high
    if math.isfinite(value) and high_enough and low_enough:
        return
    expected = f"{'above' if above else 'at least'} {low:g}"
    expected += f" and {'below' if below else 'at most'} {high:.10g}" if high < math.inf else " and finite"
    raise SettingError(name, value, expected)


def check_fields(owner: Any, names: str, low: float, high: float = math.inf, **ends: bool) -> None:
    """Apply `check_range` to several attributes of `owner`, whose names are separated by spaces."""
    for name in names.split():
        check_range(name, getattr(owner, name), low, high, **ends)


def check_choice(name: str, value: object, *choices: str) -> None:
    """Raise `SettingError` unless `value` is one of `choices`."""
    if value not in choices:
        raise SettingError(name, value, f"one of {', '.join(choices)}.{suggestion(str(value), choices)}")
