"""The recipes' TensorBoard view of an optimizer, for a training loop of one's own."""

import atexit
import importlib.util
import operator
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from asr.errors import UserError, check_range
from asr.optim._frameworks import uncompiled
from asr.optim.pipeline import Pipeline
from asr.optim.report import StepReport

_PACKAGES = {"tensorboard": "tensorboard", "google_crc32c": "google-crc32c", "matplotlib": "matplotlib"}  # by module


class ReportWriter:
    """Writes the report of every step for TensorBoard, with the tags, charts, heat maps and tables of a recipe's run.

    Call `add` after each `optimizer.step()`, and `close` at the end, which a `with` block does by itself. Under
    torch.distributed, all ranks have the same report. One rank writes it, and no call waits for another rank.

    Args:
        optimizer: An optimizer of `asr.optim`, or Lightning's or Accelerate's wrapper of one.
        log_dir: The folder for the event file. The new steps replace what it holds from the first of them on.
        flush_steps: The number of steps whose figures are fetched from the device together. Only a fetch waits for it.
        layer_steps: The number of steps between two entries of the curves for single layers.
        rank: The rank that writes.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        log_dir: str | os.PathLike[str],
        *,
        flush_steps: int = 50,
        layer_steps: int = 1,
        rank: int = 0,
    ) -> None:
        self._optimizer = _reporting_optimizer(optimizer)
        check_range("flush_steps", flush_steps, 1)
        check_range("layer_steps", layer_steps, 1)
        check_range("rank", rank, 0, dist.get_world_size() - 1 if _is_distributed() else float("inf"))
        missing = [package for module, package in _PACKAGES.items() if importlib.util.find_spec(module) is None]
        if missing:
            raise UserError(f"ReportWriter needs more packages than the optimizers do: pip install {' '.join(missing)}")
        from asr.optim.logs.report_queue import ReportQueue  # this imports TensorBoard

        folder = Path(log_dir).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"log_dir: cannot make the folder {folder} ({error.strerror}). Choose another.") from None
        self._queue = ReportQueue(self._optimizer, folder, flush_steps, layer_steps)
        self._rank = rank
        self._latest: tuple[int, StepReport] | None = None
        self._used_learning_rate: Tensor | float | None = None
        self._is_closed = False
        self._hook = self._optimizer.register_step_post_hook(self._remember_learning_rate)
        atexit.register(self.close)  # or a script that never closes it would lose its last steps

    @uncompiled
    def add(self, step: int, loss: Tensor | float | None = None, ids: Iterable[object] = ()) -> None:
        """Log the optimizer's latest step under this number, without waiting for the device.

        Args:
            step: The step's number, which must grow from one optimizer step to the next.
            loss: The value for `train/loss` and for the tables of the largest steps.
            ids: The names of the step's examples, for those tables.
        """
        step = self._checked(step)
        report = getattr(self._optimizer, "report", None)
        if report is None:
            raise UserError(
                "the optimizer has not taken a step yet: call ReportWriter.add after optimizer.step(), and with "
                "gradient accumulation only after the last micro-batch of a step"
            )
        if self._latest is not None:
            latest_step, latest_report = self._latest
            if step == latest_step and report is latest_report:
                return
            if step <= latest_step:
                raise UserError(f"ReportWriter.add got step {step} after step {latest_step}: count on through epochs")
        loss = None if loss is None else _snapshot("loss", loss)
        if self._used_learning_rate is None:  # no hook has run, as in the replay of a CUDA graph
            self._remember_learning_rate()
        learning_rate = self._used_learning_rate
        assert learning_rate is not None
        self._used_learning_rate = None
        self._latest = step, report
        if self._writes():
            self._queue.add_step(step, time.time(), report, learning_rate, loss, ids)

    @uncompiled
    def add_scalars(self, step: int, values: Mapping[str, Tensor | float]) -> None:
        """Log further curves by their tags, such as `dev/wer`, without waiting for the device."""
        step = self._checked(step)
        snapshots = {tag: _snapshot(tag, value) for tag, value in values.items()}
        if self._writes():
            self._queue.add_scalars(step, time.time(), snapshots)

    @uncompiled
    def flush(self) -> None:
        """Write the curves of all steps so far. This waits for the device."""
        self._queue.flush()

    def close(self) -> None:
        """Write what is left, with the heat maps and the tables, and close the file."""
        if self._is_closed:
            return
        self._is_closed = True
        self._hook.remove()
        atexit.unregister(self.close)
        self._queue.close()

    def state_dict(self) -> dict[str, Any]:
        """Write the steps so far, and return what the heat maps and the tables know of them, for a checkpoint."""
        return self._queue.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Let the heat maps and the tables of a resumed run begin with the steps before its checkpoint."""
        self._queue.load_state_dict(state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @uncompiled
    def _remember_learning_rate(self, *_: object) -> None:
        """Keep the learning rate of the step that has just been taken, which a scheduler may change before `add`."""
        self._used_learning_rate = _snapshot("lr", self._optimizer.param_groups[0]["lr"])

    def _checked(self, step: int) -> int:
        if self._is_closed:
            raise UserError("this ReportWriter is closed: keep the whole loop inside its `with` block")
        number = operator.index(step)
        check_range("step", number, 0)
        return number

    def _writes(self) -> bool:
        return not _is_distributed() or dist.get_rank() == self._rank


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _reporting_optimizer(optimizer: Any) -> Pipeline:
    """Return the optimizer itself. The wrappers of Lightning and of Accelerate hold it under the name `optimizer`."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if isinstance(optimizer, Pipeline):
        return optimizer
    name = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"ReportWriter takes an optimizer as its first argument, and got a {name}")
    raise UserError(
        f"{name} of {type(optimizer).__module__} does not report its steps. Use an optimizer of asr.optim, or give "
        f"this one a report by asr.optim.Wrapped(model.named_parameters(), {name}, lr=...)."
    )


def _snapshot(name: str, value: Tensor | float) -> Tensor | float:
    """Return one number as it is now. A tensor stays on its device."""
    if not isinstance(value, Tensor):
        return float(value)
    if value.numel() != 1:
        raise UserError(f"{name} must be one number, but has the shape {tuple(value.shape)}: pass its mean or its sum")
    return value.detach().reshape(()).to(torch.float32, copy=True)
