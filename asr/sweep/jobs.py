"""Runs one job of a sweep so that its failure stays its own, and finds out whether it is still to do."""

import contextlib
import gc
import traceback
from dataclasses import dataclass

import torch

from asr.errors import TrainingDiverged, UserError
from asr.progress import note
from asr.runs import RunFolder
from asr.settings import Settings
from asr.stages import has_same_training, is_finished, run_stages
from asr.stages.launch import flushing_subnormals
from asr.sweep.messages import SharedMessages


@dataclass(frozen=True)
class Outcome:
    """How a run ended.

    Attributes:
        status: One of "done", "skipped" (it had finished earlier), "diverged", "refused" (for wrong input) or "failed".
        message: The error, if there was one.
    """

    status: str
    message: str = ""

    @property
    def is_good(self) -> bool:
        return self.status in ("done", "skipped")


def earlier_outcome(settings: Settings) -> Outcome | None:
    """Return how the run ended under these settings and data, or None if it is still to do. This writes nothing."""
    folder = RunFolder.of(settings)
    # Whatever is wrong with the folder, the run itself will say it.
    with contextlib.suppress(OSError, UserError, KeyError, TypeError):
        if not has_same_training(settings):
            return None
        if folder.results.exists():
            return Outcome("skipped") if is_finished(settings) else None
        message = folder.divergence()
        return Outcome("diverged", message) if message else None
    return None


def attempt(settings: Settings, first: str, last: str, messages: SharedMessages | None = None) -> Outcome:
    """Run the stages, and return how they ended. An interrupt is no failure of the run, and stops the whole sweep.

    `messages` holds what the earlier runs in this process have all said, which is not printed again.
    """
    try:
        with flushing_subnormals(), (messages or SharedMessages()).left_out():
            run_stages(settings, first, last)
        outcome = Outcome("done")
    except TrainingDiverged as error:
        outcome = Outcome("diverged", str(error))
    except UserError as error:
        outcome = Outcome("refused", str(error))
    except OSError as error:
        outcome = Outcome("failed", str(error))
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome("failed", f"{type(error).__name__}: {error}")
    if not outcome.is_good:
        note(f"{outcome.status}: {outcome.message}")
    gc.collect()  # the next run needs this one's memory
    with contextlib.suppress(RuntimeError):  # a fault on the GPU is raised again, and the sweep must still report
        torch.cuda.empty_cache()
    return outcome
