"""Says which weights of a run a command uses, in messages and in the files that it writes."""

from dataclasses import dataclass
from pathlib import Path

import torch

from asr.errors import some
from asr.integrity import file_sha256
from asr.runs.folder import RunFolder


@dataclass(frozen=True)
class UsedCheckpoint:
    """The weights that a model was loaded with.

    Attributes:
        path: The checkpoint's file.
        averaged: Whether the weights are its moving average, and not those of its last step.
        steps: The training step after which it was saved, or several for an average of checkpoints. None is known
            for some files.
        sha256: The checksum of the file when it was read. It tells the file from a later checkpoint of the same name.
    """

    path: Path
    averaged: bool
    steps: tuple[int, ...]
    sha256: str

    @classmethod
    def of(cls, folder: RunFolder, path: Path, averaged: bool) -> "UsedCheckpoint":
        """Describe a checkpoint whose weights have been read, and which is thus known to be whole."""
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)  # mapping leaves the tensors unread
        step = state.get("step") or state.get("position", {}).get("step")
        if not step and path == folder.model:
            step = folder.read_info().get("steps")
        steps = state.get("steps") or ([step] if step else [])
        return cls(path, averaged, tuple(steps), file_sha256(path))

    def __str__(self) -> str:
        facts = []
        if self.steps:
            facts.append(f"{'step' if len(self.steps) == 1 else 'steps'} {some(self.steps)}")
        facts.append("moving average of the weights" if self.averaged else "weights without the moving average")
        return f"{self.path} ({', '.join(facts)})"

    def record(self) -> dict[str, object]:
        """Return the facts that a result or an export keeps of its checkpoint."""
        return {"name": self.path.name, "sha256": self.sha256, "steps": list(self.steps), "averaged": self.averaged}
