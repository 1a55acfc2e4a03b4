"""Optimizers that share one pipeline: measure, clip, direction, limit, apply, constrain."""

from asr.optim.adam import Adam, Lamb
from asr.optim.constraints import semi_orthogonal
from asr.optim.natural_gradient import NaturalGradientSgd
from asr.optim.pipeline import Pipeline
from asr.optim.report import StepReport
from asr.optim.sgd import SgdMaxChange
from asr.optim.wrapped import Wrapped

__all__ = ["Adam", "Lamb", "NaturalGradientSgd", "Pipeline", "SgdMaxChange", "StepReport", "Wrapped", "semi_orthogonal"]
