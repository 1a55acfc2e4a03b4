"""The rule by which `kernels=auto` chooses for each op on a GPU."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass

import torch

from asr.kernel_choice.calls import representative_calls
from asr.kernel_choice.trial_cache import CannotLaunch, Outcome, TrialRunner
from asr.ops.kernels import FUSED, TORCH, Call

_DECISIVE_MEMORY_SHARE = 0.25  # of the card. Saving this much outweighs being slower


@dataclass(frozen=True)
class Decision:
    """Who computes one op, and why."""

    choice: str
    reason: str
    warning: str | None = None


def stock_because(obstacle: str) -> Decision:
    """Return the decision for an op on a GPU where Triton cannot run at all."""
    return Decision(TORCH, "the fused kernels cannot run here", f"stock torch computes every op, since {obstacle}")


def decide_by_trials(
    calls: Iterable[Call], runner: TrialRunner, device: torch.device, fused_before: Iterable[str] = ()
) -> Mapping[str, Decision]:
    """Decide for each op among `calls`. The ops in `fused_before` stay fused if they agree, even if they are slower."""
    by_op = representative_calls(calls)
    card_mib = torch.cuda.get_device_properties(device).total_memory / 2**20
    with closing(runner):
        try:
            outcomes = {op: runner.outcome(op, own_calls) for op, own_calls in by_op.items()}
        except CannotLaunch as error:
            return dict.fromkeys(by_op, stock_because(str(error)))
    return {op: decide(op, outcome, card_mib, op in fused_before) for op, outcome in outcomes.items()}


def decide(op: str, outcome: Outcome, card_mib: float, fused_before: bool = False) -> Decision:
    """Take the fused body only if it agrees with stock torch, and is faster or needed for memory."""
    trial = outcome.trial
    if trial is None:
        advice = "The next new run tries it again. If it fails again, please report it with `asr doctor --report DIR`."
        warning = f"{op} FAILED its trial ({outcome.failure}), so stock torch computes it. {advice}"
        return Decision(TORCH, f"its trial failed: {outcome.failure}", warning)
    if not trial.agrees:
        advice = f"Please report this with `asr doctor --report DIR`. To try it again, delete {outcome.path}."
        finding = f"relative error {trial.error:.1e}, where {trial.tolerance:.0e} is allowed"
        warning = f"the fused kernel of {op} gives WRONG NUMBERS here ({finding}), so stock torch computes it. {advice}"
        return Decision(TORCH, f"the fused kernel disagrees with stock torch: {finding}", warning)
    if trial.torch_ms is None:
        return Decision(FUSED, "it agrees, and stock torch runs out of memory")
    times = f"{trial.fused_ms:.3g} ms fused, {trial.torch_ms:.3g} ms in stock torch"
    if trial.fused_ms < trial.torch_ms:
        return Decision(FUSED, f"it agrees and is faster: {times}")
    saved_mib = (trial.torch_mib or 0) - (trial.fused_mib or 0)
    if saved_mib > _DECISIVE_MEMORY_SHARE * card_mib:
        return Decision(FUSED, f"it agrees and saves {saved_mib / 1024:.1f} GiB: {times}")
    if fused_before:
        return Decision(FUSED, f"it agrees, and the run has used it so far: {times}")
    return Decision(TORCH, f"the fused kernel is not faster: {times}")
