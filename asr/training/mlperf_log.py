"""The log that MLPerf's compliance checker reads, written through the mlperf-logging package."""

import importlib.util
import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from asr.devices import device_name
from asr.errors import UserError
from asr.optim.schedules import WarmupHoldDecay
from asr.progress import note, warn
from asr.training.callbacks import Callbacks
from asr.training.trainer import Trainer

_REFERENCE_PARAMETERS = 49_006_080
_CURE = "Install it with: pip install mlperf-logging (the extra `mlperf`)"


@contextmanager
def open_log(path: Path, wanted: bool | str, resuming: bool) -> Iterator["MlperfLog | None"]:
    """Yield the log at `path`, or None if none is written. `wanted` is `log.mlperf`. A resumed run appends."""
    installed = bool(wanted) and importlib.util.find_spec("mlperf_logging") is not None
    if wanted is True and not installed:
        raise UserError(f"log.mlperf=true needs the package mlperf-logging. {_CURE}, or set log.mlperf=false.")
    if not installed:
        if wanted:
            warn(f"no MLPerf log is written, since the package mlperf-logging is missing. {_CURE}.")
        yield None
        return
    note(f"MLPerf's log: {path}")
    with closing(logging.FileHandler(path, "a" if resuming else "w", "utf-8")) as file:
        yield MlperfLog(file, resuming)


class MlperfLog(Callbacks):
    """Writes the events that MLPerf's rules ask for, as the trainer reaches them."""

    def __init__(self, file: logging.Handler, resuming: bool) -> None:
        from mlperf_logging.mllog.mllog import MLLogger

        logger = logging.Logger("mlperf")  # not one of the process's, so that two runs never share a file
        logger.addHandler(file)
        self._log = MLLogger(logger, root_dir=str(Path(__file__).parents[2]))
        self._resuming = resuming
        if not resuming:
            self._log.event("cache_clear", False)  # that takes root's rights, so it is left to the user
            self._log.start("init_start")

    def describe(self, values: Mapping[str, Any], trainer: Trainer, eval_samples: int) -> None:
        """Log the hyperparameters, from the run's settings `values` by dotted key.

        One that this run does not have is left out, so that the checker reports it as missing.
        """
        if self._resuming:
            self._log.event("resumed_after_step", trainer.position.step)
            return
        for key, value in (_submission(trainer, eval_samples) | _optimizer(trainer) | _data(values)).items():
            if value is not None:
                self._log.event(key, value)

    def run_started(self) -> None:
        if not self._resuming:
            self._log.end("init_stop")
            self._log.start("run_start")

    def epoch_started(self, epoch: int) -> None:
        self._log.start("epoch_start", metadata={"epoch_num": epoch})

    def epoch_ended(self, epoch: int) -> None:
        self._log.end("epoch_stop", metadata={"epoch_num": epoch})

    def validation_started(self, epoch: int) -> None:
        self._log.start("eval_start", metadata={"epoch_num": epoch})

    def validation_ended(self, epoch: int, wer: float) -> None:
        self._log.event("eval_accuracy", wer / 100, metadata={"epoch_num": epoch})
        self._log.end("eval_stop", metadata={"epoch_num": epoch})

    def run_ended(self, reached_target: bool) -> None:
        self._log.end("run_stop", metadata={"status": "success" if reached_target else "aborted"})


def _submission(trainer: Trainer, eval_samples: int) -> dict[str, Any]:
    parameters = sum(param.numel() for param in trainer.model.parameters())
    batches = trainer.sampler.batches(0)
    plans = map(trainer.loader.plan, batches)
    return {
        "submission_benchmark": "rnnt",
        "submission_org": trainer.log_settings.mlperf_org,
        "submission_division": "closed" if parameters == _REFERENCE_PARAMETERS else "open",
        "submission_status": "research",
        "submission_platform": device_name(trainer.device),
        "seed": trainer.seed,
        "train_samples": len(trainer.dataset.utterances),
        "eval_samples": eval_samples,
        "global_batch_size": max(map(len, batches)),
        "gradient_accumulation_steps": max(len(plan.micro_batches) + len(plan.fillers) for plan in plans),
        "model_eval_ema_factor": trainer.settings.ema_decay,
    }


def _optimizer(trainer: Trainer) -> dict[str, Any]:
    used = trainer.optimizer.defaults
    schedule = trainer.schedule
    beta_1, beta_2 = used.get("betas", (None, None))
    facts = {
        "opt_name": type(trainer.optimizer).__name__.lower(),
        "opt_base_learning_rate": used["lr"],
        "opt_lamb_epsilon": used.get("eps"),
        "opt_lamb_beta_1": beta_1,
        "opt_lamb_beta_2": beta_2,
        "opt_weight_decay": used.get("weight_decay"),
        "opt_gradient_clip_norm": used["max_grad_norm"],
    }
    if isinstance(schedule, WarmupHoldDecay):
        facts |= {
            "opt_learning_rate_alt_warmup_func": True,
            "opt_learning_rate_alt_decay_func": True,
            "opt_learning_rate_warmup_epochs": schedule.warmup_epochs,
            "opt_lamb_learning_rate_hold_epochs": schedule.hold_epochs,
            "opt_lamb_learning_rate_decay_poly_power": schedule.decay,
            "opt_lamb_learning_rate_min": schedule.min_lr,
        }
    return facts


def _data(values: Mapping[str, Any]) -> dict[str, Any]:
    bins = values.get("features.num_mel_bins")  # a user's own front end may have none
    return {
        "model_weights_initialization_scale": values.get("model.init_scale"),
        "data_train_max_duration": values["train.max_seconds"],
        "data_train_num_buckets": values["train.buckets"],
        "data_speed_perturbaton_min": round(1 - values["augment.speed"], 9),  # MLPerf's spelling
        "data_speed_perturbaton_max": round(1 + values["augment.speed"], 9),
        "data_spec_augment_freq_n": values["augment.frequency_masks"],
        "data_spec_augment_freq_min": 0,
        "data_spec_augment_freq_max": int(values["augment.frequency_mask_share"] * bins) if bins else None,
        "data_spec_augment_time_n": values["augment.time_masks"],
        "data_spec_augment_time_min": 0,
        "data_spec_augment_time_max": values["augment.time_mask_share"],
        "eval_max_prediction_symbols": values["decode.max_tokens"],
    }
