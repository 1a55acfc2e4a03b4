"""The TDT loss on a CPU. The RNN-T's body computes it, since its sum over the paths takes any arcs."""

from asr.ops.joint_rnnt.cpu import loss, working_dtype

__all__ = ["loss", "working_dtype"]
