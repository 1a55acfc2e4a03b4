"""Edit distance of 100,000 pairs that are already encoded, beside kaldialign."""

import kaldialign
import torch
from timing import DEVICE, header, race

from asr.ops import edit_distance


def main() -> None:
    ref, sizes = torch.randint(1000, (100_000, 35)), torch.randint(5, 36, (100_000,))
    hyp = torch.where(torch.rand(ref.shape) < 0.1, 0, ref)
    pairs = [(r[:size], h[:size]) for r, h, size in zip(ref.tolist(), hyp.tolist(), sizes.tolist(), strict=True)]
    inputs = [x.to(DEVICE) for x in (ref, hyp, sizes, sizes)]
    times = race(
        {"ours": lambda: edit_distance(*inputs), "peer": lambda: [kaldialign.edit_distance(*pair) for pair in pairs]}, 3
    )
    ours, peer = times.values()
    print(f"{header()}\n{ours:.1f} ms, kaldialign {peer:.0f} ms: {peer / ours:.1f}× as fast")


if __name__ == "__main__":
    main()
