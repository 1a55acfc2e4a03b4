"""The stages from a corpus to its error rates. Each does only the work that is not done yet."""

from pathlib import Path

import torch

from asr.devices import choose_device
from asr.errors import UserError, suggestion
from asr.ops import k2_backend
from asr.progress import note
from asr.settings import Settings
from asr.stages import assembly, decode, download, features, lang, prepare, score, train
from asr.stages.context import Context
from asr.stages.run_folder import RunFolder
from asr.training.trainer import Trainer

__all__ = ["STAGES", "prepared_trainer", "run_stages"]

_MODULES = (download, prepare, features, lang, train, decode, score)
STAGES = tuple(module.__name__.rpartition(".")[2] for module in _MODULES)


def _number(stage: int | str) -> int:
    for number, name in enumerate(STAGES):
        if str(stage) in (str(number), name):
            return number
    known = ", ".join(f"{number} {name}" for number, name in enumerate(STAGES))
    raise UserError(f"there is no stage '{stage}'.{suggestion(str(stage), STAGES)} The stages are {known}.")


def run_stages(settings: Settings, first: int | str = 0, last: int | str = "score") -> Path:
    """Run the stages from `first` to `last`, given by number or name. Returns the run's folder."""
    numbers = range(_number(first), _number(last) + 1)
    if not numbers:
        raise UserError(f"--stage {first} comes after --stop-stage {last}, so nothing would run")
    folder, device = RunFolder(Path(str(settings.exp_dir)).expanduser()), choose_device(settings.device)
    if settings.backend == "k2" and numbers[0] <= _number("train"):
        k2_backend.check_device(device)
    context = Context(settings, folder, Path(settings.cache_dir).expanduser(), device)
    with folder.claim(settings, device):
        for number in numbers:
            note(f"== stage {number}: {STAGES[number]}")
            _MODULES[number].run(context)
    return folder.path


def prepared_trainer(settings: Settings, device: torch.device) -> Trainer:
    """Run the stages before training, and return the trainer, for callers that take the steps themselves."""
    folder = RunFolder(run_stages(settings, last="lang"))
    context = Context(settings, folder, Path(settings.cache_dir).expanduser(), device)
    return assembly.build_trainer(context, lang.load(context))
