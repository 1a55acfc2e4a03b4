"""The ops: tensors in, tensors out. Each has fused bodies for a GPU and a CPU, and one in stock torch."""

from asr.ops import lfmmi
from asr.ops.ctc import ctc_loss
from asr.ops.edit_distance import edit_distance
from asr.ops.joint_rnnt import joint_rnnt_loss
from asr.ops.kernels import use_kernels

__all__ = ["ctc_loss", "edit_distance", "joint_rnnt_loss", "lfmmi", "use_kernels"]
