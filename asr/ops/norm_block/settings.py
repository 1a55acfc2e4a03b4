"""The settings that every body of the op takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NormSettings:
    relu: bool  # whether a ReLU comes before the norm
    bypass_scale: float
    momentum: float
    eps: float
