"""The LF-MMI denominator, forward and backward, beside our stock body, a plain torch loop and, if it imports, k2.

The graph is estimated from text, as the lang stage does it. Unlike a random graph, it has a few states with many arcs.
"""

from functools import partial

import numpy as np
from timing import DEVICE, ON_GPU, header, peak_mib, race

from asr.doctor.peers import OURS, denominator_contenders
from asr.doctor.sizes import Sizes, op_call
from asr.kernel_choice.trial import run_with

SIZES = Sizes() if ON_GPU else Sizes(batch=8)


def main() -> None:
    graph = op_call("lfmmi_denominator", SIZES).sizes["graph"]
    print(
        f"{header()}; {SIZES.batch} × {SIZES.chain_frames} frames, {graph.states:,} states, {len(graph.source):,} "
        f"arcs, at most {np.bincount(graph.target).max()} arcs into one state"
    )
    contenders = denominator_contenders(DEVICE, SIZES)
    contenders["kernels=torch"] = partial(run_with, "torch", contenders[OURS])
    times = race(contenders, 5)
    for name, work in contenders.items():
        memory = f", rise in peak memory {peak_mib(work):.0f} MiB" if ON_GPU else ""
        print(f"  {name:20}{times[name]:8.1f} ms: {times[name] / times[OURS]:5.2f}× our time{memory}")


if __name__ == "__main__":
    main()
