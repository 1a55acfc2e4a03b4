"""The smallest Triton kernel. Its first launch needs everything that the real ones do: a compiler and a driver."""

import torch
import triton
import triton.language as tl


@triton.jit
def _store_one(out: tl.tensor) -> None:
    tl.store(out, 1.0)


def launch(device: torch.device) -> None:
    """Compile the kernel and launch it on this device. Any failure is raised as it is."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        _store_one[1,](torch.zeros(1, device=device))
