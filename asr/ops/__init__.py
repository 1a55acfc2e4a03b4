"""Kernels: tensors in, tensors out. Each op runs in Triton on a GPU and in numba or torch on a CPU."""

from asr.ops import lfmmi
from asr.ops.ctc import ctc_loss
from asr.ops.edit_distance import edit_distance
from asr.ops.joint_rnnt import joint_rnnt_loss

__all__ = ["ctc_loss", "edit_distance", "joint_rnnt_loss", "lfmmi"]
