"""The folder of one run: where each of its files lies, and how the settings, records and weights are read."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import yaml
from torch import Tensor

from asr.errors import UserError, some
from asr.files import make_folder, write_json, write_text
from asr.progress import warn
from asr.runs.decoded import DecodedSet
from asr.runs.migrations import Record, current_format, read_record, upgrade, upgrade_config, upgrade_training_state
from asr.runs.own_code import refuse_own_code
from asr.settings import ModelSettings, Settings, with_own_defaults
from asr.training import checkpoints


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

    @property
    def training_outputs(self) -> tuple[Path, ...]:
        """The files and folders that exist only once training has started."""
        return self.results, self.checkpoints, self.tensorboard, self.decodings, self.lang

    def has_started(self) -> bool:
        """Return whether training has started here. From then on, the folder belongs to its training settings."""
        return any(path.exists() for path in self.training_outputs)

    def can_resume(self) -> bool:
        """Return whether training has left a checkpoint to go on from."""
        return checkpoints.has_begun(self.checkpoints)

    def has_step_checkpoint(self) -> bool:
        """Return whether training has saved its state after some step."""
        return any(self.checkpoints.glob("step-*.pt"))

    def begin_model(self, write_lang: Callable[[Path], None]) -> None:
        """Remove what an earlier model has left, and have `write_lang` store the new model's lang in its folder."""
        self.discard_results()
        self.best_model.unlink(missing_ok=True)
        write_lang(self.lang)

    def read_config(self) -> Record:
        """Read the stored settings as plain data, upgraded. This imports none of the classes that they name.

        Raises `UserError` if building the settings would run code from the run's own folder.
        """
        tree = self._read_config_unchecked()
        refuse_own_code(tree, self.path)
        return tree

    def _read_config_unchecked(self) -> Record:
        try:
            tree = yaml.safe_load(self.config.read_bytes())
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
        """Read the stored settings for a report. This imports no class from outside asr.

        In the sections of asr's own classes, keys that the run lacks are filled in with their defaults.
        A folder without config.yaml gives no settings.
        """
        tree = self._read_config_unchecked() if self.config.exists() else {}
        with contextlib.suppress(UserError):
            return with_own_defaults(tree)
        return tree

    def write_config(self, settings: Settings) -> None:
        write_text(self.config, yaml.safe_dump(settings.values, sort_keys=False, allow_unicode=True))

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

        With `allow_unfinished`, the best or the newest checkpoint stands in for a final one that is not there yet.
        """
        held = {path.stem: path for path in sorted(self.checkpoints.glob("[!.]*.pt"))}
        if name in held:
            return held[name]
        if held and name != self.model.stem:
            raise UserError(f"decode.checkpoint={name} is not in {self.checkpoints}. Choose from {some(list(held))}.")
        if not held or not allow_unfinished:
            raise UserError(f"{self.path} has no trained model yet. Run with --stage train.")
        path = held.get(self.best_model.stem, max(held.values()))
        warn(f"training has not finished in {self.path}, so its checkpoint {path.name} is used")
        return path

    def read_weights(self, checkpoint: Path, averaged: bool = True) -> dict[str, Tensor]:
        """Read a checkpoint's weights onto the CPU: their moving average, or those of the last step."""
        state = _read_checkpoint(checkpoint)
        return state["average" if averaged else "model"]

    def read_training_state(self) -> Record | None:
        """Read the newest undamaged checkpoint that training can go on from, if there is one."""
        state = self.checkpoint_folder(keep=1).newest()
        return state and upgrade_training_state(state, self.checkpoints)

    def checkpoint_folder(self, keep: int) -> checkpoints.CheckpointFolder:
        """Return the object through which a trainer saves its checkpoints, of which the newest `keep` stay."""
        return checkpoints.CheckpointFolder(self.checkpoints, keep, current_format("checkpoint"))

    def write_final_model(self, weights: Record) -> None:
        """Store the weights at the end of training, which marks it as finished."""
        checkpoints.save(self.model, weights, current_format("checkpoint"))

    def write_failed_batch(self, batch: Record) -> Path:
        """Store the batch on which training diverged, and return its path."""
        checkpoints.save(self.failed_batch, batch, current_format("checkpoint"))
        return self.failed_batch

    def has_final_model(self) -> bool:
        """Return whether training has finished. A damaged final model does not count if training can make it again."""
        if not self.model.exists():
            return False
        try:
            _read_checkpoint(self.model)
        except checkpoints.DamagedCheckpoint:
            if not self.has_step_checkpoint():
                raise
            warn(f"{self.model} is damaged; going back to the checkpoint before it")
            return False
        return True


def _read_checkpoint(path: Path) -> Record:
    return upgrade("checkpoint", checkpoints.load(path, current_format("checkpoint")), path)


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
