"""Averages the last checkpoints of a run into checkpoints/average.pt."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from asr.errors import UserError
from asr.progress import bar, note
from asr.runs.folder import RunFolder, unused_path
from asr.training.checkpoints import DamagedCheckpoint, step_of

# A checkpoint holds the weights of its step and their moving average. `decode.averaged` chooses between the two.
_KINDS_OF_WEIGHTS = ("model", "average")


class _MeanOfWeights:
    """The mean of several states of one model, which are added one by one so that they need not fit in memory together.

    Weights and batch norm's running statistics are averaged. A tensor of integers, such as a count of batches, has no
    meaningful mean, and is taken from the last state.
    """

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._last: Mapping[str, Tensor] = {}
        self._count = 0

    def fits(self, weights: Mapping[str, Tensor]) -> bool:
        """Return whether these are weights of the same model as those that were added before."""
        return not self._count or _shapes(weights) == _shapes(self._last)

    def add(self, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in weights.items():
            if tensor.is_floating_point():
                # In float64, a weight that is the same in every state, such as a frozen one, comes out unchanged.
                self._sums[name] = tensor.double() + self._sums.get(name, 0)
        self._last = weights
        self._count += 1

    def mean(self) -> dict[str, Tensor]:
        means = {name: (total / self._count).to(self._last[name].dtype) for name, total in self._sums.items()}
        return dict(self._last) | means


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in weights.items()}


def average_checkpoints(folder: RunFolder, last: int) -> list[int]:
    """Write the mean of the run's `last` newest checkpoints to its average.pt, and return their steps."""
    paths = _newest(folder, last)
    means = {kind: _MeanOfWeights() for kind in _KINDS_OF_WEIGHTS}
    frozen = {}
    for path in bar("average", len(paths), "checkpoint", iterable=paths):
        state = folder.read_checkpoint(path)
        for kind, mean in means.items():
            if kind not in state or not mean.fits(state[kind]):
                raise UserError(f"{path} does not hold the same model as {paths[0].name}. Move the foreign one away.")
            mean.add(state[kind])
        frozen = {"frozen": state["frozen"]} if "frozen" in state else {}
    steps = list(map(step_of, paths))
    _keep_another_average(folder, steps)
    folder.write_averaged_model({kind: mean.mean() for kind, mean in means.items()} | {"steps": steps} | frozen)
    return steps


def _newest(folder: RunFolder, count: int) -> list[Path]:
    paths = folder.step_checkpoints()
    if len(paths) < count:
        lower = f"Lower --last to {len(paths)}, or train" if paths else "Train"
        raise UserError(
            f"--last {count}: {folder.checkpoints} holds {len(paths)} step-*.pt file(s). {lower} with "
            f"train.keep_checkpoints={count}. A checkpoint is written every train.checkpoint_steps steps."
        )
    return paths[-count:]


def _keep_another_average(folder: RunFolder, steps: list[int]) -> None:
    """Rename an average of other steps, whose checkpoints may be gone by now."""
    path = folder.averaged_model
    if not path.exists():
        return
    try:
        earlier_steps = folder.read_checkpoint(path).get("steps")
    except DamagedCheckpoint:
        folder.set_aside_damaged(path)
        return
    if earlier_steps != steps:
        label = f"{earlier_steps[0]}-{earlier_steps[-1]}" if earlier_steps else "earlier"
        kept = path.rename(unused_path(path.with_stem(f"{path.stem}-{label}")))
        note(f"the earlier average is kept as {kept}")
