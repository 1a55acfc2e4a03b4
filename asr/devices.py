"""Chooses the device, and sets how torch computes on it."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from asr.errors import UserError, check_choice
from asr.progress import note

DEVICES = ("auto", "cpu", "cuda")
_SMALLEST_PADDING_STEP = 16
_LENGTHS_PER_DOUBLING = 16


def choose_device(name: str) -> torch.device:
    """Return the device that the `device` setting names. "auto" is a GPU that this torch can use, or else the CPU."""
    check_choice("device", name, *DEVICES)
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if name == "auto":
            return torch.device("cpu")
        raise UserError(f"device=cuda, but torch {torch.__version__} sees no GPU. Use device=cpu, or see `asr doctor`.")
    gpu = torch.device("cuda", torch.cuda.current_device())
    if torch_has_kernels_for(gpu):
        return gpu
    major, minor = torch.cuda.get_device_capability(gpu)
    reason = (
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(gpu)} (sm_{major}{minor}); it was "
        f"built for {', '.join(torch.cuda.get_arch_list())}. Install a build of torch for this card"
    )
    if name == "cuda":
        raise UserError(f"device=cuda, but {reason}, or use device=cpu.")
    note(f"using the CPU, since {reason} to use it.")
    return torch.device("cpu")


def torch_has_kernels_for(gpu: torch.device) -> bool:
    """Return whether this build of torch holds machine code for the GPU, or PTX that the driver can compile for it."""
    matches = (re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name) for name in torch.cuda.get_arch_list())
    targets = [match.groups() for match in matches if match]
    if not targets:  # a build for ROCm, whose runtime decides by rules of its own
        return True
    card = torch.cuda.get_device_capability(gpu)
    for kind, major, minor, suffix in targets:
        target = int(major), int(minor)
        if suffix == "a":  # for this one architecture
            runs = card == target
        elif kind == "compute" and not suffix:
            runs = card >= target
        else:
            runs = card >= target and card[0] == target[0]
        if runs:
            return True
    return False


def device_name(device: torch.device) -> str:
    """Return the GPU's model, or the number of CPU threads in use."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def has_bf16_instructions(device: torch.device) -> bool:
    """Return whether the device multiplies bf16 in hardware: a GPU from sm_80 on, or a CPU with AVX512-BF16 or AMX."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def padded_length(length: int, device: torch.device) -> int:
    """Round a length up on a GPU, where cuDNN and cuFFT make a plan for each new shape. A CPU's is left as it is."""
    return rounded_length(length) if device.type == "cuda" else length


def rounded_length(length: int) -> int:
    """Round a length up to a multiple of 16. From 256 on, the result exceeds the length by at most a sixteenth."""
    power_of_two_below = 1 << max(0, length.bit_length() - 1)
    step = max(_SMALLEST_PADDING_STEP, power_of_two_below // _LENGTHS_PER_DOUBLING)
    return length + -length % step


class _Tf32Switch:
    """Keeps cuDNN's TF32 off for as long as any thread wants that. The setting is shared by the whole process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._changed: list[Any] = []

    def turn_off(self) -> None:
        with self._lock:
            self._users += 1
            # torch refuses to read the older `allow_tf32` once a caller has used `fp32_precision`, but not the reverse.
            cudnn: Any = torch.backends.cudnn
            for operation in cudnn.conv, cudnn.rnn:
                if operation.fp32_precision == "tf32":
                    operation.fp32_precision = "ieee"
                    self._changed.append(operation)

    def restore(self) -> None:
        with self._lock:
            self._users -= 1
            while self._changed and not self._users:
                self._changed.pop().fp32_precision = "tf32"


_tf32 = _Tf32Switch()


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, which cuDNN uses by default for float32 convolutions and recurrent layers."""
    _tf32.turn_off()
    try:
        yield
    finally:
        _tf32.restore()


@contextmanager
def deterministic_algorithms(enabled: bool = True) -> Iterator[None]:
    """Make torch use algorithms that repeat bit for bit. An op that has no such algorithm runs, with a warning."""
    if not enabled or torch.are_deterministic_algorithms_enabled():
        yield
        return
    options: Any = torch.utils.deterministic  # type: ignore[attr-defined]
    filled_before = options.fill_uninitialized_memory
    warned_before = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark_before = torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True, warn_only=True)
    options.fill_uninitialized_memory = False  # no kernel of ours reads such memory, and filling it takes time
    torch.backends.cudnn.benchmark = False  # it would choose among algorithms by timing them
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False, warn_only=warned_before)
        options.fill_uninitialized_memory = filled_before
        torch.backends.cudnn.benchmark = benchmark_before
