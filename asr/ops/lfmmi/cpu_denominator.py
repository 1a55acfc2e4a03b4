"""The denominator as a numba kernel in float64. It takes four utterances at once, one in each lane of a vector."""

import math
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from asr.ops._threads import run_in_threads
from asr.ops.lfmmi.bundles import Bundles, bundles_of
from asr.ops.lfmmi.graph import Graph

LANES = 4
_TURNS = 4
_NEGLIGIBLE = 1e-250  # a state's share of a frame; below it, the backward pass could overflow
_kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


def _generate_add_product(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
    vector = ir.VectorType(ir.DoubleType(), LANES)

    def address_of_row(place: int, row_type: ir.Type) -> Any:
        table = context.make_array(signature.args[place])(context, builder, arguments[place])
        index = context.cast(builder, arguments[place + 1], signature.args[place + 1], numba.intp)
        return builder.gep(builder.bitcast(table.data, row_type.as_pointer()), [index])

    def load_row(place: int) -> Any:
        if signature.args[place].ndim == 2:
            return builder.load(address_of_row(place, vector), align=8)
        value = builder.load(address_of_row(place, vector.element))
        in_first_lane = builder.insert_element(vector(ir.Undefined), value, ir.IntType(32)(0))
        return builder.shuffle_vector(in_first_lane, in_first_lane, ir.VectorType(ir.IntType(32), LANES)([0] * LANES))

    out = address_of_row(0, vector)
    product = builder.fmul(load_row(2), load_row(4))
    builder.store(builder.fadd(builder.load(out, align=8), product), out, align=8)


def _type_add_product(typing_context: Any, out: Any, i: Any, left: Any, j: Any, right: Any, k: Any) -> Any:
    return numba.void(out, i, left, j, right, k), _generate_add_product


# out[i] += left[j] * right[k], on contiguous float64 tables of LANES columns. numba does not vectorise so short a loop.
# A factor's table may have one dimension instead. All lanes then share its value, which saves room in the CPU's cache.
_add_product: Any = intrinsic(_type_add_product)


@_kernel
def _flow_into_bundles(shares: NDArray, bundles: Bundles, flow: NDArray) -> None:
    flow[:] = 0
    for arc in range(len(bundles.arc_source)):
        _add_product(flow, bundles.arc_bundle[arc], shares, bundles.arc_source[arc], bundles.arc_probability, arc)


@_kernel
def _forward(likelihoods: NDArray, bundles: Bundles, restart: NDArray, alpha: NDArray, sums: NDArray) -> None:
    """Fill `alpha` from its first row with each state's share after the leak, and `sums` with what it is a share of."""
    flow = np.empty((len(bundles.pdf), LANES))
    for t in range(len(alpha)):
        shares = alpha[t]
        for lane in range(LANES):
            total = 0.0
            for state in range(len(shares)):
                total += shares[state, lane]
            sums[t, lane] = total
            scale = 0.0 if total == 0 else 1 / total
            for state in range(len(shares)):
                share = shares[state, lane] * scale
                shares[state, lane] = restart[state] + (0.0 if share < _NEGLIGIBLE else share)
        if t < len(likelihoods):
            _flow_into_bundles(shares, bundles, flow)
            arrived = alpha[t + 1]
            arrived[:] = 0
            emitted = likelihoods[t]
            for bundle in range(len(flow)):
                _add_product(arrived, bundles.target[bundle], flow, bundle, emitted, bundles.pdf[bundle])


@_kernel
def _backward(
    likelihoods: NDArray, bundles: Bundles, restart: NDArray, alpha: NDArray, sums: NDArray,
    lengths: NDArray, last_beta: NDArray, utterances: NDArray, posteriors: NDArray,
) -> None:  # fmt: skip
    """Fill in the posteriors of `utterances`. A lane's beta is 0 until the frame at which its utterance ends."""
    beta = np.zeros_like(last_beta)
    flow = np.empty((len(bundles.pdf), LANES))
    onward = np.empty_like(flow)
    by_pdf = np.empty(likelihoods.shape[1:])
    for t in range(len(likelihoods) - 1, -1, -1):
        for lane in range(len(utterances)):
            if lengths[lane] == t + 1:
                beta[:, lane] = last_beta[:, lane]
            leaked = 0.0
            for state in range(len(beta)):
                if alpha[t + 1, state, lane] == 0:
                    beta[state, lane] = 0
                leaked += restart[state] * beta[state, lane]
            scale = 0.0 if sums[t + 1, lane] == 0 else 1 / sums[t + 1, lane]
            for state in range(len(beta)):
                beta[state, lane] = (beta[state, lane] + leaked) * scale

        _flow_into_bundles(alpha[t], bundles, flow)
        onward[:] = 0
        by_pdf[:] = 0
        emitted = likelihoods[t]
        for bundle in range(len(flow)):
            _add_product(onward, bundle, beta, bundles.target[bundle], emitted, bundles.pdf[bundle])
            _add_product(by_pdf, bundles.pdf[bundle], flow, bundle, onward, bundle)
        for lane in range(len(utterances)):
            if t < lengths[lane]:
                row = posteriors[utterances[lane], t]
                for pdf in range(len(by_pdf)):
                    row[pdf] = by_pdf[pdf, lane]

        beta[:] = 0
        for arc in range(len(bundles.arc_source)):
            _add_product(beta, bundles.arc_source[arc], onward, bundles.arc_bundle[arc], bundles.arc_probability, arc)


@_kernel
def _interleave(outputs: NDArray, peaks: NDArray, utterances: NDArray, lengths: NDArray, out: NDArray) -> None:
    """Fill `out` (T, pdfs, LANES) with each output minus its frame's peak, and with 0 on padding."""
    for t in range(len(out)):
        out[t] = 0
        for lane in range(len(utterances)):
            if t < lengths[lane]:
                row = outputs[utterances[lane], t]
                peak = np.float64(peaks[utterances[lane], t])
                for pdf in range(len(row)):
                    out[t, pdf, lane] = row[pdf] - peak


def _taking_turns(bundles: Bundles) -> Bundles:
    """Reorder the arcs so that neighbours leave different states, and an addition need not wait for the one before."""
    arcs = np.arange(len(bundles.arc_source))
    order = np.argsort(arcs % max(1, len(arcs) // _TURNS), kind="stable")
    return bundles._replace(
        arc_source=bundles.arc_source[order],
        arc_bundle=bundles.arc_bundle[order],
        arc_probability=bundles.arc_probability[order],
    )


def denominator(outputs: Tensor, frames: Tensor, graph: Graph, leak: float) -> tuple[Tensor, Tensor]:
    if "bundles_in_turns" not in graph._derived:
        graph._derived["bundles_in_turns"] = _taking_turns(bundles_of(graph))
    bundles: Bundles = graph._derived["bundles_in_turns"]
    initial, final = (np.exp(weights, dtype=np.float64) for weights in (graph.initial, graph.final))
    restart = leak * graph.occupancy()
    peaks = outputs.amax(2).numpy()
    totals = np.full(len(outputs), -math.inf)
    posteriors = torch.zeros_like(outputs)

    def sum_group(utterances: NDArray) -> None:
        lengths = frames.numpy()[utterances]
        likelihoods = np.empty((lengths.max(), outputs.shape[2], LANES))
        _interleave(outputs.numpy(), peaks, utterances, lengths, likelihoods)
        torch.from_numpy(likelihoods).exp_()  # torch's exponential is vectorised, and numba's is not
        alpha = np.empty((len(likelihoods) + 1, graph.states, LANES))
        alpha[0] = initial[:, None]
        sums = np.empty((len(alpha), LANES))
        _forward(likelihoods, bundles, restart, alpha, sums)

        last_beta = np.zeros((graph.states, LANES))
        for lane, (utterance, length) in enumerate(zip(utterances, lengths, strict=True)):
            ending = (alpha[length, :, lane] * final).sum()
            scales = sums[: length + 1, lane]
            if ending != 0 and scales.all():
                peak_sum = peaks[utterance, :length].sum(dtype=np.float64)
                totals[utterance] = np.log(scales).sum() + math.log(ending) + peak_sum
                last_beta[:, lane] = final / ending
        _backward(likelihoods, bundles, restart, alpha, sums, lengths, last_beta, utterances, posteriors.numpy())

    longest_first = np.argsort(-frames.numpy(), kind="stable")
    run_in_threads(sum_group, [longest_first[first : first + LANES] for first in range(0, len(outputs), LANES)])
    return torch.from_numpy(totals), posteriors
