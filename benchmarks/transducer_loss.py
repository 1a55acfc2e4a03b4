"""The joint and its loss, forward and backward, beside our stock body, torchaudio, k2 and the bare matrix products."""

from functools import partial
from unittest import mock

import torch
from timing import DEVICE, ON_GPU, header, peak_mib, race

from asr.doctor.peers import Contenders, JointAndLoss
from asr.doctor.sizes import Sizes
from asr.kernel_choice.measuring import Work
from asr.kernel_choice.trial import run_with

SIZES = Sizes() if ON_GPU else Sizes(batch=4, frames=120)
BARE_PRODUCTS = "the three bare products"


def with_every_cell_visited(work: JointAndLoss) -> None:
    """Run our loss as if paths visited every cell, so that the backward pass can leave none out."""
    with mock.patch("asr.ops.joint_rnnt.gpu_lattice.NEGLIGIBLE", 0.0):
        work.ours()


def bare_products(work: JointAndLoss) -> Work:
    """Return the joint's forward product and its two backward products, which no exact loss can do without."""
    classes, width = work.output.weight.shape
    random = partial(torch.randn, device=DEVICE, dtype=work.enc.dtype)
    hidden = random(work.cells, width)
    weight = random(classes, width)
    logit_gradient = random(work.cells, classes)
    return lambda: (hidden @ weight.T, logit_gradient @ weight, logit_gradient.T @ hidden)


def main() -> None:
    work = JointAndLoss(DEVICE, SIZES)
    print(f"{header()}; {work.cells:,} cells, {work.output.in_features} -> {work.output.out_features}")
    ours: Contenders = {"ours": work.ours, "ours, dropout 0.3": partial(work.ours, 0.3)}
    if ON_GPU:
        ours["ours, every cell visited"] = partial(with_every_cell_visited, work)
    peers: Contenders = {"kernels=torch": partial(run_with, "torch", work.ours), **work.peers()}
    times = race({**ours, **peers, BARE_PRODUCTS: bare_products(work)}, 10)
    print(f"{BARE_PRODUCTS:26}{times[BARE_PRODUCTS]:8.2f} ms")
    for name, contender in (peers | ours).items():
        line = f"{name:26}{times[name]:8.2f} ms, rise in peak memory {peak_mib(contender):6.0f} MiB"
        if name in ours:
            versus = ", ".join(f"{times[peer] / times[name]:.2f}× {peer}" for peer in peers)
            line += f"; speed {versus}; time {times[name] / times[BARE_PRODUCTS]:.2f}× the bare products"
        print(line)


if __name__ == "__main__":
    main()
