"""The folder that `asr eval` writes for one decoding: one checkpoint and one search, on any number of sets."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from asr.errors import UserError, some
from asr.files import check_format, read_json, write_json, write_text
from asr.runs.decoded import DecodedSet, as_stored
from asr.runs.folder import RunFolder
from asr.runs.migrations import Record, upgrade_decoding

FORMAT = 1
RESERVED_NAME = "format"  # in results.json, every other key is the name of a set


def default_home(run: Path) -> Path:
    """Return the folder under which a run's evaluations go unless `--out` names another."""
    return run / "eval"


def lattice_file(home: Path, key: str) -> Path:
    """Return the file of the lattices with this key, which all the decodings under `home` share."""
    return home / f"lattices-{key}.npz"


class EvaluationFolder:
    """The files of the decoding in `path`. Making this object reads and writes nothing.

    eval.json has these entries:

    - `decoding`: what the transcripts depend on, by dotted key. A folder never holds two decodings.
    - `sets`: where each set was read from, and how.
    - `run`, `label`, `checkpoint`, `settings` and `info`: what a report says of the run, which may be gone by then.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "eval.json"
        self.results = path / "results.json"
        self.decodings = path / "decode"

    def exists(self) -> bool:
        return self.record.is_file()

    def decoded(self, name: str) -> DecodedSet:
        """Return the transcripts and scores of the set `name`."""
        return DecodedSet(self.decodings / name)

    def read_record(self) -> Record:
        """Read eval.json."""
        record = _read(self.record)
        if not all(isinstance(record.get(key), dict) for key in ("decoding", "sets", "settings", "info")):
            raise UserError(f"{self.record} is damaged. Restore it, or remove its folder and run again.")
        return record

    def read_entries(self) -> Record:
        """Read the entry of each set that has been scored."""
        return _read(self.results) if self.results.exists() else {}

    def obstacle(self, decoding: Mapping[str, Any], sets: Mapping[str, Any]) -> str | None:
        """Return what would be overwritten or mixed up if this decoding of these sets were written here."""
        if not self.exists():
            run = RunFolder(self.path)
            taken = [path.name for path in (run.info, self.results, self.decodings) if path.exists()]
            return f"{taken[0]}, which `asr eval` did not write" if taken else None
        record = self.read_record()
        # A key that is newer than the folder had its default there.
        decode = {f"decode.{key}": value for key, value in upgrade_decoding(record["settings"])["decode"].items()}
        differences = _differences(decode | record["decoding"], decoding)
        if differences:
            return f"the results of another decoding ({differences})"
        for name, source in sets.items():
            differences = _differences(record["sets"].get(name, {}), source)
            if differences:
                return f"the results of another set called '{name}' ({differences})"
        return None

    def reserve(self, record: Record) -> None:
        """Make the folder that of the decoding in `record`. The sets that it already holds stay."""
        earlier_sets = self.read_record()["sets"] if self.exists() else {}
        _write(self.record, record | {"sets": earlier_sets | record["sets"]})

    def write_entry(self, name: str, entry: Record | None) -> None:
        """Put a set's entry into results.json, or with None take it out. The other sets' entries stay."""
        entries = self.read_entries() | {name: entry}
        _write(self.results, {key: value for key, value in entries.items() if value is not None})

    def write_set_aside(self, name: str, reasons: Iterable[Sequence[str]]) -> None:
        """List the id of each utterance of a set that was not scored, with the reason."""
        listing = self.decoded(name).path / "set_aside.txt"
        lines = [f"{utterance} {reason}\n" for utterance, reason in reasons]
        if lines:
            write_text(listing, "".join(lines))
        else:
            listing.unlink(missing_ok=True)


def _differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Describe the values that differ. A key that one side lacks is newer than the folder, or has no effect there."""
    keys = [key for key in now if key in stored and stored[key] != as_stored(now[key])]
    return some([f"{key} is {stored[key]} there and {as_stored(now[key])} now" for key in keys], 3)


def _read(path: Path) -> Record:
    content = read_json(path)
    version = content.pop(RESERVED_NAME, None) if isinstance(content, dict) else None
    check_format(path, version, FORMAT)
    return dict(content)


def _write(path: Path, content: Record) -> None:
    write_json(path, {RESERVED_NAME: FORMAT} | content)
