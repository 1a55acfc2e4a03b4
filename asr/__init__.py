"""End-to-end speech recognition training. docs/python.md lists the public names."""

import importlib
from typing import Any

__version__ = "0.1.0"
_OF_RECOGNIZER = ("Recognizer", "Stream", "Transcript", "Word")


def __getattr__(name: str) -> Any:
    """These names need torch, which takes seconds to import."""
    if name in _OF_RECOGNIZER:
        return getattr(importlib.import_module("asr.recognizer"), name)
    raise AttributeError(f"module 'asr' has no attribute '{name}'")
