"""What a run's folder keeps for transcribing, beside its weights and its lang."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from asr.data.utterance import SETS
from asr.errors import UserError
from asr.files import atomic, check_format, read_json, write_json
from asr.inference.pieces import Lengths
from asr.stages import prepare
from asr.stages.context import Context
from asr.stages.run_folder import RunFolder

FORMAT = 1
_UNKNOWN_LENGTHS = Lengths(typical=4.0, longest=36.0)  # of folders from before they were kept
_HEADROOM, _MOST_SECONDS = 1.25, 120.0


def _read(path: Path, *keys: str) -> list[Any] | None:
    if not path.exists():
        return None
    record = read_json(path)
    if isinstance(record, dict):
        check_format(path, record.get("format"), FORMAT)
    if not isinstance(record, dict) or not record.keys() >= set(keys):
        raise UserError(f"{path} is damaged. Restore it, or remove it and run with --stage decode.")
    return [record[key] for key in keys]


def keep_lengths(context: Context) -> None:
    train, dev, test = (prepare.utterances(context, name).durations for name in SETS)
    train = train.clip(max=context.settings.train.max_seconds)
    longest = min(_HEADROOM * float(np.concatenate([train, dev, test]).max()), _MOST_SECONDS)
    lengths = {"typical": round(min(float(np.median(train)), longest), 3), "longest": round(longest, 3)}
    write_json(context.folder.lang / "lengths.json", {"format": FORMAT} | lengths)


def kept_lengths(folder: RunFolder) -> Lengths:
    return Lengths(*_read(folder.lang / "lengths.json", *Lengths._fields) or _UNKNOWN_LENGTHS)


class KeptLm:
    """A copy of the language model of the last decoding: a chain model's graph, or a transducer's ARPA file."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder.lang / "lm"
        self._record = self.folder / "source.json"

    def key(self) -> str | None:
        """The fingerprint of what is kept, if that is whole."""
        key, sizes = _read(self._record, "key", "sizes") or (None, {})
        files = {self.folder / name: size for name, size in sizes.items()}
        return key if all(path.is_file() and path.stat().st_size == size for path, size in files.items()) else None

    def keep(self, key: str, files: Mapping[str, Path]) -> None:
        if self.key() == key:
            return
        self._record.unlink(missing_ok=True)
        for name, source in files.items():
            with atomic(self.folder / name) as scratch:
                shutil.copyfile(source, scratch)
        sizes = {name: (self.folder / name).stat().st_size for name in files}
        write_json(self._record, {"format": FORMAT, "key": key, "sizes": sizes})

    def discard(self) -> None:
        """Only the record: the copy may be the last one, and the settings of a later call may name it."""
        self._record.unlink(missing_ok=True)
