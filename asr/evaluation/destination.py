"""Gives each decoding a folder, in which it replaces no results of another."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock

from asr.errors import UserError
from asr.evaluation.searches import Decoding
from asr.evaluation.sets import EvaluationSet
from asr.files import make_folder
from asr.inference.sets import DecodedWholeSet, Sweep
from asr.runs import RunFolder
from asr.runs.evaluated import FORMAT, EvaluationFolder, default_home, lattice_file
from asr.runs.migrations import Record
from asr.runs.scored import score_decoded
from asr.runs.used_checkpoint import UsedCheckpoint

_UNSAFE = re.compile(r"[^\w.,=+-]+")
_LONGEST_NAME = 160  # in bytes


class Destination:
    """The place of one call's results. Several calls may write to it at the same time.

    Args:
        run: The run that is evaluated.
        out: The folder that `--out` names.
        sets: The sets that are evaluated.
        has_several_decodings: Whether each decoding gets a folder under `out`. Otherwise `out` itself is that folder.
    """

    def __init__(
        self, run: RunFolder, out: Path | None, sets: Sequence[EvaluationSet], has_several_decodings: bool
    ) -> None:
        self.home = out or default_home(run.path)
        self._run = run
        self._has_subfolders = has_several_decodings or out is None
        self._sources = {each.name: each.source for each in sets}
        self._folders: dict[Decoding, EvaluationFolder] = {}
        self._lock = FileLock(self.home / ".lock")
        nearest = next(folder for folder in (self.home, *self.home.absolute().parents) if os.path.exists(folder))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"the results cannot be written to {self.home}. Name another folder with --out DIR.")

    def folder_of(self, decoding: Decoding) -> EvaluationFolder:
        """Return the folder for a decoding, without writing. Raises `UserError` if `--out` holds other results."""
        if decoding in self._folders:
            return self._folders[decoding]
        if not self._has_subfolders:
            folder = EvaluationFolder(self.home)
            obstacle = folder.obstacle(decoding.identity, self._sources)
            if obstacle:
                raise UserError(f"{self.home} holds {obstacle}. Name another folder with --out, or remove this one.")
            return folder
        name = _folder_name(decoding)
        names = itertools.chain([name], (f"{name},try={number}" for number in itertools.count(2)))
        folders = (EvaluationFolder(self.home / each) for each in names)
        return next(folder for folder in folders if not folder.obstacle(decoding.identity, self._sources))

    def lattice_files(self, key: str) -> list[Path]:
        """Return the file for the lattices with this key, and then the run's own, which may hold them too."""
        homes = [self.home, default_home(self._run.path)]
        return [lattice_file(home, key) for home in homes] + [
            self._run.decoded(name).lattices for name in ("dev", "test")
        ]

    def write(
        self,
        decoding: Decoding,
        checkpoint: UsedCheckpoint,
        scored_set: EvaluationSet,
        found: DecodedWholeSet,
        device: torch.device,
        further: Record,
    ) -> Record:
        """Write a set's transcripts and detail files, and return its entry in results.json, with `further` in it."""
        name = scored_set.name
        references = scored_set.scoring_rule({each.id: each.text.split() for each in scored_set.utterances})
        found = found.under(scored_set.scoring_rule)
        speakers = {utterance.id: utterance.speaker for utterance in scored_set.utterances}
        hypotheses = found.sweep[decoding.weights]
        first_pass: tuple[Sweep, None] | None = None
        if found.first_pass:
            first_pass = {None: found.first_pass[decoding.weights]}, None
        make_folder(self.home, "--out")
        with self._lock:
            folder = self._folders[decoding] = self.folder_of(decoding)
            folder.reserve(self._record(decoding, checkpoint))
            folder.write_entry(name, None)  # earlier scores must not stand beside the new transcripts
            decoded = folder.decoded(name)
            decoded.write({None: hypotheses}, None, references, speakers, {"version": FORMAT}, first_pass)
            folder.write_set_aside(name, scored_set.set_aside)
            entry = score_decoded(decoded, folder.path, None, device) | further
            folder.write_entry(name, entry)
        return entry

    def _record(self, decoding: Decoding, checkpoint: UsedCheckpoint) -> Record:
        return {
            "run": str(self._run.path.resolve()),
            "label": _folder_name(decoding),
            "checkpoint": checkpoint.record(),
            "decoding": decoding.identity,
            "sets": self._sources,
            "settings": decoding.settings,
            "info": self._run.read_info(),
        }


def _folder_name(decoding: Decoding) -> str:
    """Return the decoding's overrides as a name, in which a path is cut down to its last component."""
    words = [f"{override.key}={os.path.basename(override.text or 'default')}" for override in decoding.overrides]
    name = _UNSAFE.sub("_", ",".join(words))
    return name.encode()[:_LONGEST_NAME].decode(errors="ignore") or "default"
