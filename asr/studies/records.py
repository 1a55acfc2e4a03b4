"""Convergence records: for each batch size, the samples that several seeds needed to reach a target WER."""

import math
from dataclasses import asdict, dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from asr.errors import UserError, check_choice, check_fields, check_range
from asr.files import check_format, read_json, write_json

FORMAT = 1
FEWEST_RUNS = 3
POLICIES = ("keep", "pad", "drop")
MLPERF = "mlperf"
_MLPERF_UTTERANCES = 278_500  # roughly, LibriSpeech without its utterances of over 16.7 s


def epoch_samples(utterances: int, batch: int, last_batch: str) -> int:
    """Count the samples in an epoch whose partial last batch is kept, padded with repeats or dropped."""
    if last_batch == "pad":
        return math.ceil(utterances / batch) * batch
    if last_batch == "drop":
        return utterances // batch * batch
    return utterances


@dataclass(frozen=True)
class Point:
    """The runs of one batch size, and the samples that each needed to reach the target WER."""

    batch: float  # utterances in an update; their mean, where batches are filled up to `batch_seconds`
    batch_seconds: float | None
    last_batch: str
    samples_per_epoch: int
    validate_epochs: int
    samples: list[float]  # for each run; infinite if it missed the target, which the file stores as null
    seeds: list[int] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)  # those that affect training

    def __post_init__(self) -> None:
        check_fields(self, "batch batch_seconds samples_per_epoch validate_epochs", 0, above=True)
        check_choice("last_batch", self.last_batch, *POLICIES)

    @property
    def reached(self) -> list[float]:
        return [each for each in self.samples if each != math.inf]

    @property
    def can_be_recorded(self) -> bool:
        """This tells whether enough runs reached the target.

        One run may miss it, since the mean drops the slowest run. The miss is recorded, so as not to hide that a seed
        can fail.
        """
        return len(self.reached) >= max(FEWEST_RUNS, len(self.samples) - 1)


@dataclass(frozen=True)
class Record:
    """The convergence points of one recipe and one target WER."""

    recipe: str
    target_wer: float
    utterances: int | None  # in the training set
    points: list[Point]  # by rising batch size
    corpus: dict[str, str] = field(default_factory=dict)  # the settings that name the training and dev sets

    def save(self, path: Path) -> None:
        content = asdict(self)
        for point in content["points"]:  # JSON has no infinity
            point["samples"] = [None if each == math.inf else each for each in point["samples"]]
        write_json(path, {"format": FORMAT, **content})

    def nearest(self, batch: float) -> Point:
        return min(self.points, key=lambda point: abs(point.batch - batch))

    def samples_per_epoch(self, batch: float, last_batch: str) -> int:
        """Return the samples in an epoch at this batch size and `train.last_batch`, from a point if one has both."""
        for point in self.points:
            if point.last_batch == last_batch and math.isclose(point.batch, batch, rel_tol=1e-6):
                return point.samples_per_epoch
        if self.utterances is None or (batch % 1 and last_batch != "keep"):
            raise UserError(f"this record lacks the length of an epoch at batch size {batch:g} with '{last_batch}'")
        samples = epoch_samples(self.utterances, math.ceil(batch), last_batch)
        if not samples:
            raise UserError(f"the {self.utterances} training utterances do not fill one batch of {batch:g}")
        return samples


def load_record(name: str) -> Record:
    """Load a record by its path, by the name of a recipe that ships with one, or by the name "mlperf"."""
    path = Path(name).expanduser()
    if not path.is_file():
        if name == MLPERF:
            return _mlperf()
        path = Path(str(resources.files("asr.recipes")), f"{name}.convergence.json")
    if not path.is_file():
        raise UserError(
            f"there is no record '{name}'. Give --record a file from `asr convergence record`, demo or {MLPERF}."
        )
    try:
        content: dict[str, Any] = dict(read_json(path))
        found = content.pop("format")
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} is no convergence record. Make one with `asr convergence record`.") from None
    check_format(path, found, FORMAT)
    try:
        points = sorted(map(_read_point, content.pop("points")), key=lambda point: point.batch)
        return _checked(Record(**content, points=points))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or record it again.") from None


def _read_point(stored: dict[str, Any]) -> Point:
    return Point(**{**stored, "samples": [math.inf if each is None else each for each in stored["samples"]]})


def _checked(record: Record) -> Record:
    check_range("target_wer", float(record.target_wer), 0)
    check_range("utterances", record.utterances, 1)
    if not record.points or len({point.batch for point in record.points}) < len(record.points):
        raise ValueError("it must have points, each for a different batch size")
    for point in record.points:
        if not point.can_be_recorded:
            raise ValueError(f"a point needs {FEWEST_RUNS} runs that reached the target, and at most one that did not")
        for samples in point.reached:
            check_range("samples", samples, 1)
    return record


def _mlperf() -> Record:
    try:
        path = Path(str(resources.files("mlperf_logging")), "rcp_checker/training_3.1.0/rcps_rnnt.json")
    except ImportError:
        raise UserError("MLPerf's reference epochs come from its package: pip install mlperf-logging") from None
    size = _MLPERF_UTTERANCES
    points = [
        Point(entry["BS"], None, "keep", size, 1, [size * epochs for epochs in entry["Epochs to converge"]])
        for entry in sorted(read_json(path).values(), key=lambda entry: entry["BS"])
    ]
    return Record("librispeech/rnnt", 5.8, size, points, {"corpus._target_": "asr.local.librispeech.LibriSpeech"})
