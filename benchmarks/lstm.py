"""The upper LSTM stack of MLPerf's encoder alone, forward and backward in bf16, beside cuDNN."""

from dataclasses import replace

from timing import DEVICE, ON_GPU, header

from asr.doctor.sizes import Sizes, op_call
from asr.kernel_choice.trial import try_op


def main() -> None:
    print(header())
    if not ON_GPU:
        print("This needs a GPU. On a CPU, every choice of kernels runs torch's own LSTM.")
        return
    for batch in 16, 64, 256:
        trial = try_op([(op_call("lstm", replace(Sizes(), batch=batch)), 1)], DEVICE, "bf16")
        peer = "out of memory"
        if trial.torch_ms is not None:
            peer = f"{trial.torch_ms:.1f} ms, or {trial.torch_ms / trial.fused_ms:.2f}× our time"
        print(f"  {batch} utterances: {trial.fused_ms:.1f} ms; cuDNN {peer}; relative error {trial.error:.1e}")


if __name__ == "__main__":
    main()
