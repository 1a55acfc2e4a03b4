"""The ops, which take tensors and return tensors.

Each op's package checks the inputs and then calls one of several implementations, its *bodies*: fused kernels for a GPU
or a CPU, or stock torch. `kernels` decides which. A module `reference` is a slow, plain version to check them against.
"""

from asr.ops import lfmmi
from asr.ops.ctc import ctc_loss
from asr.ops.edit_distance import edit_distance
from asr.ops.joint_rnnt import joint_rnnt_loss
from asr.ops.joint_tdt import joint_tdt_loss
from asr.ops.kernels import use_kernels

__all__ = ["ctc_loss", "edit_distance", "joint_rnnt_loss", "joint_tdt_loss", "lfmmi", "use_kernels"]
