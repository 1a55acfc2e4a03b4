"""Chooses the kernels of a training run, prints the choices and records them in the run's folder."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from asr.kernel_choice import check_fused_can_run
from asr.kernel_choice.decisions import Decision, decide_by_trials, stock_because
from asr.kernel_choice.hardware import describe_hardware
from asr.kernel_choice.trial_cache import TrialRunner
from asr.kernel_choice.workloads import OPTIMIZER_RULES
from asr.ops.kernels import AUTO, FUSED, OPS, TORCH, Call, known_obstacle, obstacle
from asr.parallel import shards
from asr.progress import note, warn
from asr.stages.context import Context
from asr.training.trainer import Trainer

_UNUSED = Decision(TORCH, "this run does not use it")
_SCORED_PAIRS = 1024  # validation and scoring compare transcripts in batches of about this size
_SCORED_TOKENS = 128


def choose_for_training(context: Context, trainer: Trainer) -> dict[str, str]:
    """Return the choice for each op, to hand to `use_kernels`. All ranks must call this together."""
    check_fused_can_run(context.settings.kernels, context.device)
    asked = context.settings.kernels.by_op()
    hardware = context.ranks.gather(describe_hardware(context.device))[0]
    earlier, same_hardware = context.ranks.gather(_earlier_choices(context, trainer, hardware))[0]

    decisions = {}
    for op, choice in asked.items():
        if choice != AUTO:
            decisions[op] = Decision(choice, "the settings ask for it")
        elif earlier.get(op) == TORCH or (op in earlier and same_hardware):
            decisions[op] = Decision(earlier[op], "the run has used it so far")
        elif context.device.type != "cuda":
            decisions[op] = Decision(FUSED, "a CPU needs no trial")
    if undecided := [op for op in OPS if op not in decisions]:
        fused_before = [op for op in undecided if op in earlier]
        decisions |= dict.fromkeys(undecided, _UNUSED) | _decide_on_gpu(context, trainer, undecided, fused_before)
    decisions |= _where_a_rank_cannot_launch(context, [op for op in OPS if asked[op] == AUTO], decisions)

    decisions = {op: decisions[op] for op in OPS}
    _announce(decisions, earlier, context.device)
    choices = {op: decision.choice for op, decision in decisions.items()}
    reasons = {op: decision.reason for op, decision in decisions.items()}
    record = partial(context.folder.update_info, kernels=choices, kernel_reasons=reasons, kernel_hardware=hardware)
    context.ranks.on_rank_zero(record)
    return choices


def _earlier_choices(context: Context, trainer: Trainer, hardware: dict[str, Any]) -> tuple[dict[str, str], bool]:
    """Return the choices of a run that is being resumed, and whether they were made for this very hardware."""
    if trainer.position.step == 0:
        return {}, False
    info = context.folder.read_info()
    if "kernels" not in info:  # the run began before there was a choice
        return dict.fromkeys(OPS, FUSED), False
    if info["kernel_hardware"]["type"] != hardware["type"]:  # a CPU's fused bodies are not a GPU's
        return {}, False
    return info["kernels"], info["kernel_hardware"] == hardware


def _decide_on_gpu(context: Context, trainer: Trainer, ops: list[str], fused_before: list[str]) -> dict[str, Decision]:
    """Let rank 0 try those of `ops` that the run uses, and return its decisions on every rank."""
    ranks = context.ranks
    if obstacles := list(filter(None, ranks.gather(known_obstacle(context.device)))):
        return dict.fromkeys(ops, stock_because(obstacles[0]))
    calls = [call for call in _calls_of_run(trainer) if call.op in ops]
    decisions: dict[str, Decision] = {}

    def try_ops() -> None:
        seconds = context.settings.kernels.trial_seconds
        runner = TrialRunner(context.device, trainer.precision, context.cache_dir, seconds)
        decisions.update(decide_by_trials(calls, runner, context.device, fused_before))

    ranks.on_rank_zero(try_ops, takes_long=True)
    return ranks.gather(decisions)[0]


def _calls_of_run(trainer: Trainer) -> list[Call]:
    calls = [*trainer.largest_op_calls(), Call("edit_distance", {"batch": _SCORED_PAIRS, "tokens": _SCORED_TOKENS})]
    optimizer = trainer.optimizer
    rules = [cls.__name__ for cls in type(optimizer).__mro__ if cls.__name__ in OPTIMIZER_RULES]
    if rules and optimizer._moments:  # any other rule has no fused body
        shapes = [tuple(shards.local(param).shape) for group in optimizer.param_groups for param in group["params"]]
        calls.append(Call("optimizer", {"rule": rules[0], "shapes": shapes}))
    return calls


def _where_a_rank_cannot_launch(
    context: Context, automatic_ops: list[str], decisions: Mapping[str, Decision]
) -> dict[str, Decision]:
    """Give up the automatic choices of fused kernels if some machine lacks what Triton needs, such as a compiler."""
    fused = [op for op in automatic_ops if decisions[op].choice == FUSED]
    if not fused or context.device.type != "cuda":
        return {}
    obstacles = list(filter(None, context.ranks.gather(obstacle(context.device))))
    return dict.fromkeys(fused, stock_because(obstacles[0])) if obstacles else {}


def _announce(decisions: Mapping[str, Decision], earlier: Mapping[str, str], device: torch.device) -> None:
    if device.type != "cuda" and len(set(decisions.values())) == 1:
        note(f"kernels: {decisions[OPS[0]].choice} for every op")
    else:
        for op, decision in decisions.items():
            if decision != _UNUSED:
                note(f"kernels.{op}: {decision.choice} ({decision.reason})")
    for warning in dict.fromkeys(decision.warning for decision in decisions.values() if decision.warning):
        warn(warning)
    used = {op: decision.choice for op, decision in decisions.items() if decision != _UNUSED}
    if changed := [op for op, choice in used.items() if earlier.get(op, choice) != choice]:
        warn(f"the run has so far used other kernels for {', '.join(changed)}, so rounding and dropout will differ")
