"""Kaldi's online natural gradient (Povey, Zhang and Khudanpur, 2015)."""

from asr.optim.natural_gradient.optimizer import NaturalGradientSgd

__all__ = ["NaturalGradientSgd"]
