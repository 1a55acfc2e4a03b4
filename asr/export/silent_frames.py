"""Takes digital silence out of features, for exported graphs, whose callers compute the features themselves.

It does to frames what `asr.audio.digital_silence` and `asr.audio.room_tone` do to samples, in terms that ONNX has.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.audio.room_tone import ENOUGH_SECONDS, MENDED_SECONDS, RISE_DB, SOUND_SECONDS, SOUND_SHARE

EDGE_FRAMES = 2
_EDGE_FALL = 6.2  # the fall in log energy to a window that holds only 2.5 ms of sound, from the one before it
_EDGE_SHARE = 0.85  # in quiet audio, such a window has this share of its bins at the floor instead
_SILENT = -15.9  # Kaldi's filter bank gives a window of equal samples -15.94 in every bin
_FRAMES_PER_SECOND = 100
_RISE = RISE_DB * math.log(10) / 10
_SOUND_REACH = round(SOUND_SECONDS * _FRAMES_PER_SECOND) // 2
_FAR = 1e4  # beyond any log-mel value


def without_silent_frames(features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return log-mel features (N, T, bins) with each clip's other frames moved to its front, and their number.

    A clip without digital silence, or with nothing else, is returned exactly as it is. T must be at least 1.
    """
    times = torch.arange(features.shape[1], device=features.device)
    is_real = times < lengths[:, None]
    is_silent = is_real & (features.max(2).values < _SILENT)
    is_kept = is_real & ~_widened(is_silent, 1)  # the window of a neighbour is mostly silent
    is_untouched = is_real & ~_widened(is_silent, 3)  # these windows hold no silence at all

    levels = features.mean(2)
    quietest = levels.masked_fill(~is_untouched, _FAR).min(1, keepdim=True).values
    loudest = levels.masked_fill(~is_untouched, -_FAR).max(1, keepdim=True).values
    is_loud = is_kept & (levels > quietest + (SOUND_SHARE * (loudest - quietest)).clamp(min=_RISE))
    is_sound = _widened(~_widened(~is_loud, _SOUND_REACH), _SOUND_REACH)  # only the runs that are long enough
    is_room = (is_untouched & (levels <= quietest + _RISE / 2)).float()[:, :, None]
    room_tone = (features * is_room).sum(1, keepdim=True) / is_room.sum(1, keepdim=True).clamp(min=1)

    is_tone = _lacks_tone(is_kept, is_sound) | _lacks_tone(is_kept.flip(1), is_sound.flip(1)).flip(1)
    is_tone = is_tone & is_real
    features = torch.where(is_tone[:, :, None], room_tone, features)
    is_kept = is_kept | is_tone | (is_real & (_count(is_untouched) == 0))
    order = (times + (~is_kept).long() * features.shape[1]).float().argsort(1)
    return features.gather(1, order[:, :, None].expand_as(features)), _count(is_kept)[:, 0].to(lengths.dtype)


def frames_before_zeros(features: Tensor) -> Tensor:
    """Return the frames that each row of log-mel features (N, T, bins) would have without the zeros at its audio's end.

    A frame belongs to the audio if its centre does. So one or two more frames hear the audio, and the second of them
    only with the faint edge of its window. The result is exact only up to T - `EDGE_FRAMES`.
    """
    is_sound = features.max(2).values >= _SILENT
    hearing = _count(is_sound.flip(1).long().cumsum(1) > 0)
    times = torch.arange(features.shape[1], device=features.device)
    levels = features.mean(2)
    falls = F.pad(levels[:, :-1] - levels[:, 1:], (1, 0))
    is_faint = (falls > _EDGE_FALL) | ((features < _SILENT).float().mean(2) > _EDGE_SHARE)
    return (hearing - 1 - _count(is_faint & (times == hearing - 1))).clamp(min=0)[:, 0]


def _count(mask: Tensor) -> Tensor:
    return mask.long().sum(1, keepdim=True)


def _widened(mask: Tensor, frames: int) -> Tensor:
    """Return a mask (N, T) that also holds within this many frames of where `mask` does."""
    return F.max_pool1d(mask.float()[:, None], 2 * frames + 1, 1, frames)[:, 0] > 0


def _lacks_tone(is_kept: Tensor, is_sound: Tensor) -> Tensor:
    """Return the silent frames at each clip's start that must become room tone, since its own pause is too short."""
    is_leading = is_kept.long().cumsum(1) == 0
    first_sound = _count(is_sound.long().cumsum(1) == 0)
    pause = first_sound - _count(is_leading)
    is_tight = (pause < round(ENOUGH_SECONDS * _FRAMES_PER_SECOND)) & (_count(is_sound) > 0)
    times = torch.arange(is_kept.shape[1], device=is_kept.device)
    return is_leading & is_tight & (times >= first_sound - round(MENDED_SECONDS * _FRAMES_PER_SECOND))
