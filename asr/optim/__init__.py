"""Optimizers that share one pipeline: measure, clip, direction, limit, apply, constrain."""

from asr.optim.adam import Adam, Lamb
from asr.optim.constraints import semi_orthogonal
from asr.optim.logs.writer import ReportWriter
from asr.optim.muon import Muon
from asr.optim.natural_gradient import NaturalGradientSgd
from asr.optim.pipeline import Pipeline
from asr.optim.report import StepReport
from asr.optim.scaled_adam import ScaledAdam
from asr.optim.sgd import SgdMaxChange
from asr.optim.wrapped import Wrapped

__all__ = [
    "Adam",
    "Lamb",
    "Muon",
    "NaturalGradientSgd",
    "Pipeline",
    "ReportWriter",
    "ScaledAdam",
    "SgdMaxChange",
    "StepReport",
    "Wrapped",
    "semi_orthogonal",
]
