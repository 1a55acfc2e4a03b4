"""Describes all that a trial's outcome depends on, apart from the op's sizes."""

import ctypes
import functools
import hashlib
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import asr.ops


def describe_hardware(device: torch.device) -> dict[str, Any]:
    """Return the card, its driver and the versions of the code that runs on it. For a CPU, return only its type."""
    if device.type != "cuda":
        return {"type": device.type}
    card = torch.cuda.get_device_properties(device)
    return {
        "type": device.type,
        "card": card.name,
        "capability": f"sm_{card.major}{card.minor}",
        "multiprocessors": card.multi_processor_count,
        "memory_gib": round(card.total_memory / 2**30),
        "driver": _driver_version(),
        "torch": str(torch.__version__),
        "triton": next((package.version for package in metadata.distributions(name="triton")), None),
        "ops_sha256": _digest_of_ops(),
    }


def _driver_version() -> str | None:
    """Return the version of NVIDIA's driver, or None where its management library is absent."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    version = ctypes.create_string_buffer(96)
    if nvml.nvmlInit_v2() != 0:
        return None
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlShutdown()
    return version.value.decode()


@functools.cache
def _digest_of_ops() -> str:
    sources = sorted(Path(asr.ops.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
