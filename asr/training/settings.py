"""The `train` and `log` sections of a run's settings."""

import os
from dataclasses import dataclass

import torch

from asr.errors import SettingError, check_choice, check_fields, check_range

ALL_LAYERS = "all"
_MOST_WORKERS = 20


@dataclass(frozen=True)
class TrainSettings:
    """How long a model trains, on which batches, and how each step is computed.

    Attributes:
        epochs: Training ends after this many epochs. An epoch goes through the training set once. Raising this
            or `max_steps` trains a run further.
        max_steps: If set, training ends after this many optimizer steps at the latest. The schedules `cosine` and `wsd`
            are fitted to whichever end comes first.
        stop_wer: If set, training ends at the first validation whose dev WER, in percent, is at or below this.
        global_batch: The number of utterances in one optimizer step, over all ranks. If it is unset, `batch_seconds`
            decides the size of a batch.
        batch_seconds: The seconds of audio in one optimizer step, over all ranks and with padding. It applies only
            while `global_batch` is unset.
        last_batch: What becomes of an epoch's one partial batch: `keep` it, `pad` it with repeats, or `drop` it.
        pass_utterances: The most utterances in a micro-batch, which is one forward and backward pass. Setting this,
            `pass_seconds` or `pass_cells` turns on gradient accumulation: a batch that is over a limit is split into
            micro-batches, whose gradients add up to one optimizer step.
        pass_seconds: The most seconds of audio in a micro-batch, with padding and before speed perturbation.
        pass_cells: The most lattice cells in a micro-batch, counted as utterances × 10 ms frames × (labels + 1), with
            padding and before speed perturbation.
        buckets: Utterances are sorted by length into about this many buckets, and each batch comes from one bucket.
        min_seconds: Shorter training utterances are set aside and listed. Dev and test are always used whole.
        max_seconds: Longer training utterances are set aside and listed.
        ema_decay: The decay of the exponential moving average of the weights, which validation uses.
        ema_warmup: Whether step n limits that decay to n / (n + 9), so that the initial weights are soon forgotten.
        precision: The type of the matrix products in training: `bf16`, `float32`, or `auto`, which takes bf16 only
            where the device and the model gain from it. Decoding is always in float32.
        compile: Whether `torch.compile` compiles each block of the model, which takes time at the start.
        activation_checkpointing: Whether each block's activations are computed again in the backward pass instead of
            being kept, which saves memory and costs time.
        deterministic: Whether torch uses only algorithms that repeat bit for bit, as far as it has them.
        workers: The number of data loader processes that read batches for each rank. If it is unset, a run on a CPU has
            none, and a run on GPUs has min(20, cores for each rank − 1).
        validate_epochs: The number of epochs between validations. The last step always has one.
        checkpoint_steps: The number of steps between checkpoints. The last step always has one.
        keep_checkpoints: The number of the newest checkpoints that are kept.
        max_skipped_steps: The run stops once this many steps in a row were skipped for a gradient that is not finite,
            or had a loss that is not finite or above 10,000 per frame.
        rank_invariant: Whether to turn off augmentation, dropout and batch statistics, so that results do not depend
            on how a batch is split. It serves to check a parallel set-up.
        init_from: The folder of a trained run, or a checkpoint file in it, from which the initial weights are taken,
            for fine-tuning.
        freeze: Patterns of parameter names, such as `encoder.*`. These parameters keep their initial weights.
        tune_layers: If set, only this many of the encoder's top layers learn, and the rest of it is frozen. 0 freezes
            the whole encoder, and `all` none of it.
        cache_frozen: Whether the output of the encoder's frozen layers is computed once, and read from the cache from
            then on. Of the augmentation, only the masks then apply, and they mask that output.
        pretrained: Whether the optimizer, the length and the frozen layers are chosen to suit a large pretrained model,
            in place of the recipe's. If unset, they are for an `init_from` that was imported or has 100 million
            parameters.
        little_data: Whether the optimizer, the masks and some sizes are chosen to suit under two hours of speech with
            an open vocabulary, in place of the values of custom/rnnt or custom/tdnn.
        validate_on: Manifests or folders of further sets, whose error rates each validation logs. They decide nothing.
    """

    epochs: int = 30
    max_steps: int | None = None
    stop_wer: float | None = None
    global_batch: int | None = None
    batch_seconds: float = 100.0
    last_batch: str = "keep"
    pass_utterances: int | None = None
    pass_seconds: float | None = None
    pass_cells: float | None = None
    buckets: int = 10
    min_seconds: float = 0.1
    max_seconds: float = 40.0
    ema_decay: float = 0.99
    ema_warmup: bool = True
    precision: str = "auto"
    compile: bool = False
    activation_checkpointing: bool = False
    deterministic: bool = False
    workers: int | None = None
    validate_epochs: int = 1
    checkpoint_steps: int = 500
    keep_checkpoints: int = 2
    max_skipped_steps: int = 10
    rank_invariant: bool = False
    init_from: str | None = None
    freeze: tuple[str, ...] = ()
    tune_layers: int | str | None = None
    cache_frozen: bool = False
    pretrained: bool | None = None
    validate_on: tuple[str, ...] = ()
    little_data: bool = False

    def __post_init__(self) -> None:
        check_fields(self, "epochs max_steps global_batch pass_utterances buckets", 1)
        check_fields(self, "validate_epochs checkpoint_steps keep_checkpoints max_skipped_steps", 1)
        check_choice("last_batch", self.last_batch, "keep", "pad", "drop")
        check_fields(self, "batch_seconds pass_seconds pass_cells", 0, above=True)
        check_range("min_seconds", self.min_seconds, 0.02)
        check_range("max_seconds", self.max_seconds, self.min_seconds, above=True)
        check_range("ema_decay", self.ema_decay, 0, 1, below=True)
        check_fields(self, "workers stop_wer", 0)
        check_choice("precision", self.precision, "auto", "bf16", "float32")
        if self.tune_layers != ALL_LAYERS:
            if isinstance(self.tune_layers, str):
                raise SettingError("tune_layers", self.tune_layers, f"a number of layers, or {ALL_LAYERS}")
            check_range("tune_layers", self.tune_layers, 0)
        if "" in self.validate_on:  # as an unset shell variable leaves it
            raise SettingError("validate_on", list(self.validate_on), "a list of manifests or folders")

    def worker_count(self, device: torch.device, ranks_on_machine: int = 1) -> int:
        """Return the number of data loader workers that one rank starts."""
        if self.workers is not None:
            return self.workers
        if device.type != "cuda":
            return 0  # training itself needs every core
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        idle_cores = max(0, cores // ranks_on_machine - 1)  # one core drives each GPU
        return min(idle_cores, _MOST_WORKERS)


@dataclass(frozen=True)
class LogSettings:
    """What training writes to TensorBoard and to MLPerf's log.

    Attributes:
        flush_steps: The number of steps whose figures are fetched from the device together. Every step is logged, and
            only a fetch waits for the device.
        layer_steps: The number of steps between two entries of the curves for single layers.
        transcripts: The number of dev utterances whose transcripts are shown at each validation.
        profile: Whether torch's profiler records some steps, after the first ten of this command. It writes a trace,
            and a table of the slowest operators for TensorBoard.
        profile_steps: The number of steps that the profiler records.
        mlperf: Whether to write MLPerf's log: `true`, `false`, or `auto` to write it if mlperf-logging is installed.
        mlperf_org: The submitting organisation that MLPerf's log names.
    """

    flush_steps: int = 50
    layer_steps: int = 1
    transcripts: int = 5
    mlperf: bool | str = False
    mlperf_org: str = "asr"
    profile: bool = False
    profile_steps: int = 5

    def __post_init__(self) -> None:
        check_fields(self, "flush_steps layer_steps profile_steps", 1)
        check_fields(self, "transcripts", 0)
        if self.mlperf not in (True, False, "auto"):
            raise SettingError("mlperf", self.mlperf, "true, false or auto")
