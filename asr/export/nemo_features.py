"""Turns the features that sherpa-onnx computes for NeMo's models into those that a model was trained on.

In its NeMo layouts, sherpa-onnx insists on Slaney's mel filters from 0 Hz. Only their number can be chosen. So a
graph asks for as many as the FFT can fill, and adds up their energies to those of the model's own filters.
"""

import math
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import nnls
from torch import Tensor, nn
from torchaudio.functional import melscale_fbanks

from asr.export.onnx_graphs import model_input
from asr.features.fbank import FeatureSettings
from asr.models.layers import remove_mean

_WINDOW_SECONDS = 0.025
_FLOOR = torch.finfo(torch.float32).eps  # sherpa-onnx raises every energy to at least this
_PARAKEET_ADDED_ENERGY = 2**-24
_HERTZ_PER_MEL = 200 / 3  # Slaney's scale is linear up to 1 kHz, which is 15 mels
_MELS_PER_E_FOLD = 27 / math.log(6.4)  # and logarithmic from there on
_RIDGE = 1e-3  # where two filters hold the same frequency, this favours the one that lies further above the floor
_LEAST_VARIANCE = 1e-8  # a bin that varies less than this does so by rounding


class NemoFeatures(nn.Module):
    """Maps sherpa-onnx's features (N, `bins`, T) and their lengths to the model's (N, T, its bins) and theirs.

    Args:
        settings: The model's features.
        upper_edge: The upper edge of sherpa-onnx's highest filter, in hertz.

    Attributes:
        bins: The number of filters to ask sherpa-onnx for.
    """

    mixture: Tensor

    def __init__(self, settings: FeatureSettings, upper_edge: float) -> None:
        super().__init__()
        self.kind = settings.kind
        self.cuts_silence = settings.outside_corpus().cuts_silence
        if settings.kind != "kaldi" and (settings.low_freq, settings.upper_edge) == (0, upper_edge):
            mixture = torch.eye(settings.dimension)
        else:
            mixture = _mixture(settings, upper_edge)
        self.bins = mixture.shape[1]
        self.register_buffer("mixture", mixture[:, :, None])

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        features, lengths = model_input(features.transpose(1, 2), lengths, self.cuts_silence)
        energy = features.exp()
        # An energy at the floor may be anything below it.
        energy = torch.where(energy < 1.001 * _FLOOR, _FLOOR / 2, energy)
        # As a convolution, this stays out of int8, which could not hold the range of the energies.
        energy = F.conv1d(energy.transpose(1, 2), self.mixture).transpose(1, 2)
        if self.kind == "parakeet":
            return (energy + _PARAKEET_ADDED_ENERGY).log(), lengths
        if self.kind == "mlperf":
            return _standardised(energy.log(), lengths), lengths
        return energy.clamp(min=_FLOOR).log(), lengths


def _standardised(features: Tensor, lengths: Tensor) -> Tensor:
    """Give each bin of each clip a mean of 0 and a variance of 1, as MLPerf's front end does."""
    centred, mask = remove_mean(features - features[:, :1], lengths)  # so that a constant bin is exactly 0
    centred = centred * mask
    variance = centred.square().sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    return centred * variance.clamp(min=_LEAST_VARIANCE).rsqrt()


def _mixture(settings: FeatureSettings, upper_edge: float) -> Tensor:
    """Return the weight (the model's filters, sherpa-onnx's filters) that each of the first gives to the second."""
    fft_size = 1 << (int(settings.sample_rate * _WINDOW_SECONDS) - 1).bit_length()
    theirs = _finest_filters(settings.sample_rate, fft_size, upper_edge)
    frequencies = np.fft.rfftfreq(fft_size)
    own_filters = settings.mel_filters().double().numpy()
    own_frequencies = np.fft.rfftfreq(settings.fft_size)[: own_filters.shape[1]]
    system = np.concatenate([theirs.T, _RIDGE * theirs.max() * np.eye(len(theirs))])
    rows = []
    for own_filter in own_filters:
        wanted = np.interp(frequencies, own_frequencies, own_filter)
        # With a negative weight, a loud neighbour could make an energy negative.
        weights, _ = nnls(system, np.pad(wanted, (0, len(theirs))), maxiter=50 * len(theirs))
        if not weights.any():  # the filter lies above all of theirs
            weights[-1] = 1
        rows.append(weights * wanted.sum() / (weights @ theirs).sum())  # exact for a flat spectrum
    return torch.from_numpy(np.stack(rows)).float()


def _finest_filters(sample_rate: int, fft_size: int, upper_edge: float) -> np.ndarray:
    """Return the most Slaney filters (filters, FFT bins) of which none is empty."""
    mels = 15 + _MELS_PER_E_FOLD * math.log(upper_edge / 1000)
    least_spacing = 1.01 * sample_rate / fft_size / 2  # a filter spans two spacings, and must hold an FFT bin
    count = int(mels * _HERTZ_PER_MEL / least_spacing) - 1
    with warnings.catch_warnings(action="error"):  # torchaudio only warns of an empty filter
        filters = melscale_fbanks(fft_size // 2 + 1, 0, upper_edge, count, sample_rate, "slaney", "slaney")
    return filters.T.double().numpy()
