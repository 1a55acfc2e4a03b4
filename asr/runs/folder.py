"""The folder of one run: where each of its files lies, and how the settings, records and weights are read."""

import contextlib
import copy
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import yaml
from torch import Tensor

from asr.errors import UserError, some
from asr.files import make_folder, write_json, write_text
from asr.progress import note, warn
from asr.runs.decoded import DecodedSet
from asr.runs.migrations import Record, current_format, read_record, upgrade, upgrade_config, upgrade_training_state
from asr.runs.own_code import refuse_own_code
from asr.settings import ModelSettings, Settings
from asr.settings.keys import with_values
from asr.training import checkpoints

_RECORDED_AT_THE_END = ("steps", "samples", "train_seconds")  # these entries of run.json


@lru_cache(maxsize=8)
def _parsed_yaml(content: bytes) -> Any:
    """Parse a config.yaml. One command reads it a dozen times, and parsing is far slower than reading."""
    return yaml.safe_load(content)


class ScoredFiles(NamedTuple):
    """The files that the results of one set were counted from. `speakers` is None if the run has none."""

    references: Path
    hypotheses: Path
    speakers: Path | None


class RunFolder:
    """The files of the run in `path`. Making this object reads and writes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.info = path / "run.json"
        self.results = path / "results.json"
        self.lang = path / "lang"
        self.checkpoints = path / "checkpoints"
        self.model = self.checkpoints / "final.pt"
        self.best_model = self.checkpoints / checkpoints.BEST
        self.averaged_model = self.checkpoints / "average.pt"
        self.earlier = path / "earlier"
        self.decodings = path / "decode"
        self.tensorboard = path / "tensorboard"
        self.data_report = path / "data_report.json"
        self.failed_batch = path / "failed_batch.pt"
        self.mlperf_log = path / "mlperf.log"
        self.train_log = path / "train.log"
        self.sweep_log = path / "sweep.log"

    @classmethod
    def of(cls, settings: Settings) -> "RunFolder":
        """Return the folder that `exp_dir` names."""
        return cls(Path(str(settings.exp_dir)).expanduser())

    @classmethod
    def holding(cls, checkpoint: Path) -> "RunFolder | None":
        """Return the run that a checkpoint file belongs to, if it lies in one or is a link into one."""
        above = (folder for path in (checkpoint.resolve(), checkpoint) for folder in path.parents[:2])
        return next((run for run in map(cls, above) if run.config.is_file() and run.lang.is_dir()), None)

    def neighbours(self) -> list["RunFolder"]:
        """Return the other runs in the folder above this one."""
        paths = sorted(path.parent for path in self.path.parent.glob(f"*/{self.info.name}"))
        return [run for run in map(RunFolder, paths) if run.path != self.path and run.config.is_file()]

    @property
    def training_outputs(self) -> tuple[Path, ...]:
        """The files and folders that exist only once training has started."""
        return self.results, self.checkpoints, self.tensorboard, self.decodings, self.lang, self.earlier

    def has_started(self) -> bool:
        """Return whether training has started here. From then on, the folder belongs to its training settings."""
        return any(path.exists() for path in self.training_outputs)

    def has_finished(self) -> bool:
        """Return whether training has come to its end, even if its weights have been removed since."""
        return "steps" in self.read_info()

    def is_imported(self) -> bool:
        """Return whether `asr import` made the run, which then has neither a corpus nor training settings."""
        return "imported" in self.read_info()

    def origin(self) -> Record | None:
        """Return the `source`, `revision`, `architecture` and `licence` of the pretrained model that this one is, or
        was fine-tuned from. A model from scratch has none.
        """
        info = self.read_info()
        return info.get("imported") or info.get("derived_from")

    def can_resume(self) -> bool:
        """Return whether a command goes on with the model in this folder, and does not start a new one.

        That takes a checkpoint with the optimizer's state, or any weights of a training that has finished.
        """
        if self.has_step_checkpoint() or self.model.exists():
            return True
        return bool(self.stored_checkpoints()) and self.has_finished()

    def stored_checkpoints(self) -> dict[str, Path]:
        """Return every file of weights, by the name that `decode.checkpoint` has for it."""
        return {path.stem: path for path in sorted(self.checkpoints.glob("[!.]*.pt"))}

    def step_checkpoints(self) -> list[Path]:
        """Return the checkpoints that training can go on from, oldest first."""
        return checkpoints.step_paths(self.checkpoints)

    def has_step_checkpoint(self) -> bool:
        """Return whether training has saved its state after some step."""
        return bool(self.step_checkpoints())

    def mark_unfinished(self) -> None:
        """Remove the results, and the record that training has come to its end."""
        self.discard_results()
        self.write_info(**{key: value for key, value in self.read_info().items() if key not in _RECORDED_AT_THE_END})

    def read_config(self) -> Record:
        """Read the stored settings as plain data, upgraded. This imports none of the classes that they name.

        Raises `UserError` if building the settings would run code from the run's own folder.
        """
        tree = self._read_config_unchecked()
        refuse_own_code(tree, self.whole_run())
        return tree

    def whole_run(self) -> Path:
        """Return this folder or, for a model that a run keeps in earlier/, the folder of that run."""
        above = self.path.resolve().parent
        owner = RunFolder(above.parent)
        return owner.path if above == owner.earlier and owner.config.exists() else self.path

    def _read_config_unchecked(self) -> Record:
        try:
            tree = copy.deepcopy(_parsed_yaml(self.config.read_bytes()))
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"{self.config} cannot be read ({' '.join(str(error).split())}). Restore it.") from None
        if not isinstance(tree, dict | None):
            raise UserError(f"{self.config} must hold keys and values. Restore it.")
        return upgrade_config(tree or {})

    def read_settings(self) -> Settings:
        """Read all stored settings. This needs every class that they name, that of the corpus too."""
        return Settings.parse(self.read_config())

    def read_model_settings(self) -> ModelSettings:
        """Read the settings that the model is used with. This needs no class of a corpus, optimizer or schedule."""
        return ModelSettings.parse(self.read_config())

    def read_values(self) -> Record:
        """Read the stored settings for a report. This imports no class, so the run may be anyone's.

        A folder without config.yaml gives no settings.
        """
        return self._read_config_unchecked() if self.config.exists() else {}

    def write_config(self, settings: Settings) -> None:
        self.write_values(settings.values)

    def write_values(self, tree: Record) -> None:
        """Replace config.yaml by these settings, which are plain data."""
        write_text(self.config, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))

    def update_config(self, values: Mapping[str, Any]) -> None:
        """Set these dotted keys in config.yaml."""
        self.write_values(with_values(self.read_config(), values))

    def read_info(self) -> Record:
        """Read run.json: the run's provenance, size and progress. It is empty if the file is missing."""
        return read_record("info", self.info)

    def write_info(self, **entries: Any) -> None:
        """Replace run.json by these entries."""
        write_json(self.info, {"format": current_format("info")} | entries)

    def update_info(self, **entries: Any) -> None:
        """Add these entries to run.json, replacing those of the same names."""
        self.write_info(**self.read_info() | entries)

    def read_overrides(self) -> list[str]:
        """Read the overrides of the command that started the run. The first release did not record them."""
        return list(self.read_info().get("overrides", []))

    def divergence(self) -> str | None:
        """Return the message with which the run stopped, if it stopped because it diverged."""
        failure = self.read_info().get("failure")
        if isinstance(failure, dict) and failure.get("kind") == "diverged":
            return str(failure.get("message") or "training diverged")
        return None

    def read_results(self) -> Record:
        """Read results.json: the error rates of dev and test. It is empty if the run has not been scored."""
        return read_record("results", self.results)

    def write_results(self, results: Record) -> None:
        write_json(self.results, {"format": current_format("results")} | results)

    def discard_results(self) -> None:
        self.results.unlink(missing_ok=True)

    def scored_files(self, results: Record, name: str) -> ScoredFiles:
        """Return the files that `results` names for the set `name`. Raises `UserError` if it names none."""
        entry = results[name]
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("hyp", "ref")):
            raise UserError(f"{self.results}: {name} must name its files hyp and ref. Run with --stage score.")
        hypotheses = self.path / entry["hyp"]
        speakers = DecodedSet(hypotheses.parent).speakers
        return ScoredFiles(self.path / entry["ref"], hypotheses, speakers if speakers.exists() else None)

    def event_files(self) -> list[Path]:
        """Return the TensorBoard files, in the order in which they were written."""
        return sorted(self.tensorboard.glob("*tfevents*"))

    def open_sweep_log(self) -> TextIO:
        """Open the file to which a job of a sweep appends its output, line by line."""
        make_folder(self.path, "exp_dir")
        return self.sweep_log.open("a", buffering=1, encoding="utf-8")

    def read_data_report(self) -> Record:
        """Read the figures of the data report. They are empty if there is no report."""
        return read_record("data report", self.data_report)

    def read_set_aside(self) -> dict[str, dict[str, str]]:
        """Read, for each set, the reason for each id that the run has set aside."""
        listed = self.read_data_report().get("set_aside", {})
        return {name: {row["id"]: row["reason"] for row in rows} for name, rows in listed.items()}

    def write_data_report(self, report: Record, lines: Iterable[str]) -> Path:
        """Write the data report's figures for programs and its lines for people. Return the path of the lines."""
        write_json(self.data_report, {"format": current_format("data report")} | report)
        return self.write_listing(self.data_report.stem, lines)

    def listing(self, name: str) -> Path:
        """Return the path of a text file for people, such as the list of utterances that were set aside."""
        return self.path / f"{name}.txt"

    def write_listing(self, name: str, lines: Iterable[str]) -> Path:
        """Write a text file for people, and return its path."""
        write_text(self.listing(name), "".join(f"{line}\n" for line in lines))
        return self.listing(name)

    def decoded(self, name: str) -> DecodedSet:
        """Return the transcripts and scores of the set `name`, such as "dev"."""
        return DecodedSet(self.decodings / name)

    def find_checkpoint(self, name: str, allow_unfinished: bool = False) -> Path:
        """Return the path of the checkpoint that `decode.checkpoint` names.

        With `allow_unfinished`, the best or the newest checkpoint stands in for a final one that is not there.
        """
        held = self.stored_checkpoints()
        if name in held:
            return held[name]
        is_gone = self.has_finished() and not self.has_step_checkpoint()
        if held and (name != self.model.stem or (is_gone and not allow_unfinished)):
            cure = f"Choose from {some(list(held))}"
            if name == self.averaged_model.stem:
                cure += ", or make it with `asr average`"
            raise UserError(f"decode.checkpoint={name} is not in {self.checkpoints}. {cure}.")
        if not held or not allow_unfinished:
            raise UserError(f"{self.path} has no trained model yet. Run with --stage train.")
        path = held.get(self.best_model.stem, max(self.step_checkpoints() or held.values()))
        reason = f"{self.model} is missing" if self.has_finished() else f"training has not finished in {self.path}"
        warn(f"{reason}, so its checkpoint {path.name} is used")
        return path

    def read_checkpoint(self, path: Path, mapped: bool = False) -> Record:
        """Read all that a checkpoint holds onto the CPU, in the current format.

        With `mapped`, a tensor takes memory only once it is used.
        """
        return upgrade("checkpoint", checkpoints.load(path, current_format("checkpoint"), mapped), path)

    def read_weights(self, checkpoint: Path, averaged: bool = True, mapped: bool = False) -> dict[str, Tensor]:
        """Read a checkpoint's weights onto the CPU: their moving average, or those of the last step."""
        state = self.read_checkpoint(checkpoint, mapped)
        weights = state["average" if averaged else "model"]
        return (
            self.read_frozen(checkpoint.resolve().with_name(state["frozen"])) | weights
            if "frozen" in state
            else weights
        )

    def frozen_files(self) -> list[Path]:
        """Return the files that hold the frozen weights which the run's checkpoints leave out. Most runs have none."""
        return sorted(self.checkpoints.glob("frozen-*.weights"))

    def read_frozen(self, path: Path) -> dict[str, Tensor]:
        """Map the weights in one of the `frozen_files`."""
        try:
            return dict(self.read_checkpoint(path, mapped=True)["model"])
        except (FileNotFoundError, checkpoints.DamagedCheckpoint):  # no other checkpoint could stand in
            raise UserError(
                f"{path} is missing or damaged. It holds the frozen weights of the checkpoints beside it, so copy it "
                "with them. A run with the same train.init_from and frozen layers writes the same file."
            ) from None

    def read_training_state(self) -> Record | None:
        """Read the newest undamaged checkpoint that training can go on from, if there is one."""
        state = self.checkpoint_folder(keep=1).newest()
        if not state:
            return None
        state = upgrade_training_state(state, self.checkpoints)
        # The best weights may be of a later step than this state, and worse ones must not replace them.
        with contextlib.suppress(FileNotFoundError, checkpoints.DamagedCheckpoint):
            state["best_wer"] = min(state["best_wer"], self.read_checkpoint(self.best_model).get("wer", math.inf))
        return state

    def keep_damaged_checkpoints(self, step: int) -> None:
        """Rename the damaged files that training from `step` on would overwrite. Parts of them may be recoverable."""
        later = [path for path in self.step_checkpoints() if checkpoints.step_of(path) > step]
        for path in *later, self.model, self.best_model:
            try:
                self.read_checkpoint(path)
            except FileNotFoundError:
                continue
            except checkpoints.DamagedCheckpoint:
                self.set_aside_damaged(path)

    def set_aside_damaged(self, checkpoint: Path) -> None:
        """Give a damaged checkpoint a name under which nothing reads or overwrites it."""
        kept = checkpoint.rename(unused_path(checkpoint.with_suffix(".damaged")))
        note(f"the damaged {checkpoint.name} is kept as {kept}")

    def checkpoint_folder(self, keep: int) -> checkpoints.CheckpointFolder:
        """Return the object through which a trainer saves its checkpoints, of which the newest `keep` stay."""
        return checkpoints.CheckpointFolder(self.checkpoints, keep, current_format("checkpoint"))

    def write_final_model(self, weights: Record) -> None:
        """Store the weights at the end of training, which marks it as finished."""
        checkpoints.save(self.model, weights, current_format("checkpoint"))

    def write_averaged_model(self, weights: Record) -> None:
        """Store the mean of several checkpoints."""
        checkpoints.save(self.averaged_model, weights, current_format("checkpoint"))

    def write_failed_batch(self, batch: Record) -> Path:
        """Store the batch on which training diverged, and return its path."""
        checkpoints.save(self.failed_batch, batch, current_format("checkpoint"))
        return self.failed_batch

    def has_final_model(self) -> bool:
        """Return whether training has finished. A damaged final model does not count if training can make it again."""
        if not self.model.exists():
            return False
        try:
            self.read_checkpoint(self.model, mapped=True)
        except checkpoints.DamagedCheckpoint:
            if not self.has_step_checkpoint():
                raise
            warn(f"{self.model} is damaged; going back to the checkpoint before it")
            return False
        return True


def unused_path(wanted: Path) -> Path:
    """Return `wanted`, or if that is taken, the same with a number before its suffix."""
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if not os.path.lexists(path))


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Return the folders of all runs at or under `folders`, each once, whatever links lead to it."""
    seen: set[Path] = set()
    found: list[Path] = []
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Give run folders, or folders above them.")
        was_seen = folder.resolve() in seen
        under = list(_walk(folder, seen))
        if not under and not was_seen and not any(run.resolve().is_relative_to(folder.resolve()) for run in found):
            raise UserError(
                f"there is no run under {folder}: a run's folder holds config.yaml, run.json or results.json"
            )
        found += under
    return found


def _walk(top: Path, seen: set[Path]) -> Iterator[Path]:
    for parent, children, _ in os.walk(top, followlinks=True):
        folder = RunFolder(Path(parent))
        if folder.path.resolve() in seen:
            children.clear()
            continue
        seen.add(folder.path.resolve())
        skipped = []
        if _holds_a_run(folder):
            yield folder.path
            skipped = [path.name for path in folder.training_outputs]
        children[:] = sorted(name for name in children if name not in skipped and not name.startswith("."))


def _holds_a_run(folder: RunFolder) -> bool:
    if folder.info.is_file() or folder.results.is_file():
        return True
    return folder.config.is_file() and b"recipe:" in folder.config.read_bytes()  # many programs have a config.yaml
