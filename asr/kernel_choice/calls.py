"""Reduces the op calls that a run makes to the few that are worth a trial, and describes them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from asr.ops.kernels import Call

# These sizes change from batch to batch. All the others belong to the model.
_SIZES_OF_BATCH = ("batch", "frames", "labels", "samples", "tokens", "most_states")


def describe(call: Call) -> dict[str, Any]:
    """Return a call's sizes as plain data, with counts in place of graphs and of lists of shapes."""
    sizes = dict(call.sizes)
    if graph := sizes.pop("graph", None):
        sizes |= {"states": graph.states, "arcs": len(graph.source)}
    if graphs := sizes.pop("graphs", None):
        sizes["most_states"] = max(graph.states for graph in graphs)
    if shapes := sizes.pop("shapes", None):
        sizes |= {"tensors": len(shapes), "parameters": sum(math.prod(shape) for shape in shapes)}
    return sizes


def describe_roughly(call: Call) -> dict[str, Any]:
    """Describe a call with its batch's sizes rounded up to powers of two, so that similar runs share a trial."""
    sizes = describe(call)
    return sizes | {name: 1 << (sizes[name] - 1).bit_length() for name in _SIZES_OF_BATCH if name in sizes}


def representative_calls(calls: Iterable[Call]) -> dict[str, list[tuple[Call, int]]]:
    """For each op, return the largest call of each kind, with the number of calls of that kind."""
    largest: dict[str, Call] = {}
    counts: Counter[str] = Counter()
    for call in calls:
        of_model = {name: size for name, size in describe(call).items() if name not in _SIZES_OF_BATCH}
        kind = f"{call.op} {of_model}"
        largest[kind] = max(largest.get(kind, call), call, key=_volume)
        counts[kind] += 1
    by_op = defaultdict(list)
    for kind, call in largest.items():
        by_op[call.op].append((call, counts[kind]))
    return dict(by_op)


def _volume(call: Call) -> int:
    return math.prod(call.sizes[name] + 1 for name in _SIZES_OF_BATCH if name in call.sizes)
