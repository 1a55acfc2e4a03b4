"""Encoders, which turn features into the frames that the head of any family reads."""

from asr.models.encoders.base import Encoder, EncoderSettings

__all__ = ["Encoder", "EncoderSettings"]
