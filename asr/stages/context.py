"""What every stage is given."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from asr.settings import Settings
from asr.stages.run_folder import RunFolder


@dataclass(frozen=True)
class Context:
    settings: Settings
    folder: RunFolder
    cache_dir: Path
    device: torch.device
    digests: dict[str, str] = field(default_factory=dict)  # of the corpus's files, once they are known
