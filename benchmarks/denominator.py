"""The LF-MMI denominator, forward and backward, beside plain torch and, if it imports, k2."""

from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import torch
from timing import DEVICE, header, race
from transducer_loss import peak_mib

from asr.ops import k2_backend
from asr.ops.lfmmi import Graph, denominator

FRAMES, STATES, ARCS, PDFS = 150, 3000, 50_000, 2000


def random_graph() -> Graph:
    draw = np.random.default_rng(0)
    arcs = np.arange(ARCS) % STATES, draw.integers(STATES, size=ARCS), draw.integers(PDFS, size=ARCS)
    return Graph(*arcs, np.full(ARCS, np.log(STATES / ARCS)), np.full(STATES, -np.log(STATES)), np.zeros(STATES))


def main() -> None:
    batch, graph = 64 if DEVICE.type == "cuda" else 8, random_graph()
    outputs, frames = torch.randn(batch, FRAMES, PDFS, device=DEVICE, requires_grad=True), torch.full((batch,), FRAMES)
    source, target, pdf = (torch.tensor(x, device=DEVICE).long() for x in (graph.source, graph.target, graph.pdf))
    chance = torch.tensor(graph.weight, device=DEVICE).exp()[:, None]

    def ours(leak: float = 0.0) -> torch.Tensor:
        return torch.autograd.grad(denominator(outputs, frames, graph, leak).log_likelihood.sum(), outputs)[0]

    def plain() -> torch.Tensor:
        shares, sums = outputs.new_full((STATES, batch), 1 / STATES), []
        for likelihoods in outputs.exp().permute(1, 2, 0).contiguous().unbind():
            flow = shares.index_select(0, source) * likelihoods.index_select(0, pdf) * chance
            shares = torch.zeros_like(shares).index_add(0, target, flow)
            sums.append(shares.sum(0))
            shares = shares / sums[-1]
        return torch.autograd.grad(torch.stack(sums).log().sum(), outputs)[0]

    contenders: dict[str, Callable[[], object]] = {
        "ours": ours,
        "ours, leak 0.1": lambda: ours(0.1),
        "plain torch": plain,
    }
    if find_spec("k2") and DEVICE.type == "cuda" and k2_backend.require().with_cuda:
        fsa = graph.to_k2()
        contenders["k2, beam 8"] = lambda: k2_backend.load("graphs").path_sums(outputs, frames, [fsa], 8.0)
    times, expected = race(contenders, 5), plain()
    print(f"{header()}; {batch} × {FRAMES} frames, {STATES:,} states, {ARCS:,} arcs")
    print(f"the gradient differs from plain torch's by {(ours() - expected).norm() / expected.norm():.1e}")
    for name, work in contenders.items():
        memory = f", rise in peak memory {peak_mib(work):.0f} MiB" if DEVICE.type == "cuda" else ""
        print(f"  {name:15}{times[name]:8.1f} ms: {times[name] / times['ours']:5.2f}× our time{memory}")


if __name__ == "__main__":
    main()
