"""Front ends, which turn audio into features, and the augmentation and storage of those features."""

from asr.features.base import FrontEnd, FrontEndSettings

__all__ = ["FrontEnd", "FrontEndSettings"]
