"""Describes the installed packages. It imports them only when asked, so that a broken one can be reported."""

import importlib
import platform
from importlib import metadata

import asr
from asr.errors import UserError

# Each distribution, with the module that proves that it works.
REQUIRED_PACKAGES = {
    "torch": "torch",
    "torchaudio": "torchaudio",
    "numba": "numba",
    "numpy": "numpy",
    "lhotse": "lhotse",
    "hydra-core": "hydra",
    "tensorboard": "tensorboard",
    "soundfile": "soundfile",
    "av": "av",
    "sentencepiece": "sentencepiece",
    "kaldifst": "kaldifst",
    "kaldilm": "kaldilm",
}


def describe_platform() -> str:
    """Return the versions of asr, Python and the operating system in one line."""
    return f"asr {asr.__version__}, Python {platform.python_version()}, {platform.platform()}"


def imported_version(package: str) -> str:
    """Import a required package and return its version."""
    importlib.import_module(REQUIRED_PACKAGES[package])
    return metadata.version(package)


def installed_version(package: str) -> str:
    """Return a package's version without importing it, or "not installed"."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_k2() -> str:
    """Say which k2 is installed, or why none can be used."""
    from asr.ops import k2_backend

    try:
        k2 = k2_backend.require()
    except UserError as error:
        return f"optional. {error}"
    return f"{installed_version('k2')}, built {'with' if k2.with_cuda else 'without'} CUDA"
