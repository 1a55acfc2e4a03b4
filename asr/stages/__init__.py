"""The stages from a corpus to its error rates. Each stage does only the work that is not done yet."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from asr.errors import UserError, some, suggestion
from asr.kernel_choice import choices_without_trial
from asr.ops import k2_backend, use_kernels
from asr.processes import interruptible
from asr.progress import note
from asr.runs import RunFolder
from asr.runs.claim import claim
from asr.runs.log import logging_command
from asr.settings import Settings, flatten, training_values
from asr.stages import assembly, decode, download, features, lang, prepare, same_data, score, sounds, train
from asr.stages.context import Context
from asr.training.trainer import Trainer

__all__ = ["STAGES", "has_same_training", "is_finished", "prepared_trainer", "run_stages", "stage_numbers"]

_MODULES = (download, prepare, features, lang, train, decode, score)
STAGES = tuple(module.__name__.rpartition(".")[2] for module in _MODULES)
_OWN_TO_A_MACHINE = {"exp_dir", "cache_dir", "train.workers", "parallel.processes"}


def stage_numbers(first: int | str, last: int | str) -> range:
    """Return the numbers of the stages from `first` to `last`, which are given by number or by name.

    As in Kaldi's recipes, a negative `first` means from the start, and a `last` such as 100 means to the end.
    """
    before_all = str(first).startswith("-") and str(first)[1:].isdecimal()
    after_all = str(last).isdecimal() and int(last) >= len(STAGES)
    start = 0 if before_all else _number(first)
    stop = len(STAGES) if after_all else _number(last) + 1
    numbers = range(start, stop)
    if not numbers:
        raise UserError(f"--stage {first} comes after --stop-stage {last}, so nothing would run")
    return numbers


def _number(stage: int | str) -> int:
    for number, name in enumerate(STAGES):
        if str(stage) in (str(number), name):
            return number
    known = ", ".join(f"{number} {name}" for number, name in enumerate(STAGES))
    raise UserError(f"there is no stage '{stage}'.{suggestion(str(stage), STAGES)} The stages are {known}.")


def run_stages(settings: Settings, first: int | str = 0, last: int | str = "score") -> Path:
    """Run the stages from `first` to `last`, which are given by number or by name. Return the run's folder."""
    numbers = stage_numbers(first, last)
    context = Context.of(settings)
    ranks = context.ranks
    if settings.backend == "k2" and numbers[0] <= _number("train"):
        k2_backend.check_device(context.device)
    if numbers[-1] >= _number("lang") and not context.folder.has_started():
        context.family.check_lm_size()  # the stages before the one that reads the model may take hours
    if numbers[0] < _number("features") <= numbers[-1]:
        sounds.check_folders(settings)
    with interruptible(), ranks.explaining_lost_contact(), ExitStack() as stack:
        _check_ranks_have_same_settings(context)
        after_training = numbers[0] > _number("train")
        ranks.on_rank_zero(lambda: stack.enter_context(claim(context.folder, settings, context.device, after_training)))
        run_as = [settings.recipe, *settings.overrides, f"--stage={first}", f"--stop-stage={last}"]
        ranks.on_rank_zero(lambda: stack.enter_context(logging_command(context.folder, run_as)))
        for number in numbers:
            note(f"== stage {number}: {STAGES[number]}")
            stage = _MODULES[number]
            if stage is train:
                train.run(context)
            else:
                ranks.on_rank_zero(partial(_run_outside_training, stage, context), takes_long=True)
    return context.folder.path


def _run_outside_training(stage: ModuleType, context: Context) -> None:
    choices = choices_without_trial(context.settings.kernels, context.device, context.folder.read_info())
    with use_kernels(**choices):
        stage.run(context)


def _check_ranks_have_same_settings(context: Context) -> None:
    """Each machine has its own command line. Another seed on one of them would silently give it other batches."""
    values = flatten(context.settings.values)
    first, *others = context.ranks.gather({key: repr(values[key]) for key in values.keys() - _OWN_TO_A_MACHINE})
    for rank, other in enumerate(others, 1):
        keys = sorted(key for key in first | other if first.get(key) != other.get(key))
        if keys:
            raise UserError(f"ranks 0 and {rank} differ in {some(keys)}. Give every machine the same command.")


def prepared_trainer(settings: Settings, device: torch.device) -> Trainer:
    """Run the stages before training and return the trainer, for callers that take the steps themselves."""
    folder = RunFolder(run_stages(settings, last="lang"))
    context = Context(settings, folder, settings.cache_path, device)
    return assembly.build_trainer(context, lang.load(context))


def has_same_training(settings: Settings) -> bool:
    """Return whether the run's folder holds these training settings. Raises `UserError` if it cannot be read."""
    return training_values(RunFolder.of(settings).read_settings()) == training_values(settings)


def is_finished(settings: Settings) -> bool:
    """Return whether the run's results are those of these decoding settings and of the present data.

    The folder is only read. Raises `UserError` if the data has not been prepared, or differs from the training data.
    """
    context = Context(settings, RunFolder.of(settings), settings.cache_path, torch.device("cpu"))
    if not context.folder.results.exists():
        return False
    same_data.check_same_data(context)
    return decode.is_up_to_date(context)
