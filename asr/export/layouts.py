"""The layouts in which sherpa-onnx loads a model, and the choice among them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from torch import nn

from asr.export.check import check_ctc_graph, check_graphs, check_nemo_ctc_graph, check_nemo_graphs, check_online_graphs
from asr.export.nemo_features import NemoFeatures
from asr.export.nemo_graphs import NemoCtcScores, with_blank_last, write_nemo_ctc_graph, write_nemo_graphs
from asr.export.online_graphs import write_online_graphs
from asr.export.onnx_graphs import CtcScores, write_ctc_graph, write_graphs
from asr.export.runtime import Graph
from asr.features import FrontEndSettings
from asr.features.fbank import FeatureSettings
from asr.models.ctc import CtcModel
from asr.models.encoders.streaming import streaming_encoder_of
from asr.models.transducer import StatelessPredictor, Transducer, subsampling_of
from asr.settings import ModelSettings

_TRANSDUCER_GRAPHS = ("encoder", "decoder", "joiner")
_THEIR_FEATURES = FeatureSettings()
_ESTIMATED_FEATURES = (
    "sherpa-onnx computes other features for this kind of model than it was trained on, and the graph estimates the "
    "right ones from them: expect some transcripts to differ, most of all in very quiet recordings"
)


class Layout(ABC):
    """The ONNX files of one kind of model.

    Attributes:
        loader: The method that loads them, with its class in `sherpa_onnx`.
        graphs: The name of each file before its suffix, which is also the argument of that method.
    """

    loader: ClassVar[str]
    graphs: ClassVar[tuple[str, ...]]
    model: nn.Module
    settings: ModelSettings

    @abstractmethod
    def write(self, origin: Mapping[str, str], folder: Path) -> None:
        """Write the graphs in float32, with `origin` among their metadata."""

    @abstractmethod
    def check(self, graphs: Sequence[Graph]) -> None:
        """Run the graphs, which are in the order of their names, and compare them with torch."""

    @abstractmethod
    def caveats(self, symbols: list[str]) -> list[str]:
        """Return the ways in which sherpa-onnx's results will differ from ours. `symbols` are the model's tokens."""

    def tokens(self, symbols: list[str]) -> list[str]:
        """Return the model's tokens in the order of the graphs' outputs."""
        return symbols

    def loader_arguments(self) -> dict[str, object]:
        """Return what the loader needs beside the files."""
        features = self.settings.features
        return {"sample_rate": features.sample_rate, "feature_dim": features.dimension}


@dataclass(frozen=True)
class TransducerLayout(Layout):
    """icefall's offline layout, for a stateless transducer that emits at most one token in a frame."""

    model: Transducer
    settings: ModelSettings

    loader = "OfflineRecognizer.from_transducer"
    graphs = _TRANSDUCER_GRAPHS

    def write(self, origin: Mapping[str, str], folder: Path) -> None:
        write_graphs(self.model, self.settings.features, origin, folder)

    def check(self, graphs: Sequence[Graph]) -> None:
        check_graphs(self.model, self.settings.features.dimension, graphs)

    def caveats(self, symbols: list[str]) -> list[str]:
        return _timestamp_caveats(self.settings)

    def loader_arguments(self) -> dict[str, object]:
        penalty = self.settings.decode.blank_penalty
        return super().loader_arguments() | ({"blank_penalty": penalty} if penalty else {})


@dataclass(frozen=True)
class OnlineTransducerLayout(Layout):
    """icefall's streaming layout, for the same head over an encoder that streams."""

    model: Transducer
    settings: ModelSettings
    features: FeatureSettings

    loader = "OnlineRecognizer.from_transducer"
    graphs = _TRANSDUCER_GRAPHS

    def write(self, origin: Mapping[str, str], folder: Path) -> None:
        write_online_graphs(self.model, self.features, self.settings.decode.blank_penalty, origin, folder)

    def check(self, graphs: Sequence[Graph]) -> None:
        check_online_graphs(self.model, self.features.dimension, self.settings.decode.blank_penalty, graphs)

    def caveats(self, symbols: list[str]) -> list[str]:
        return _timestamp_caveats(self.settings)

    def loader_arguments(self) -> dict[str, object]:
        if _has_their_band(self.features):
            return super().loader_arguments()
        return super().loader_arguments() | {"low_freq": self.features.low_freq, "high_freq": self.features.high_freq}


@dataclass(frozen=True)
class NemoTransducerLayout(Layout):
    """NeMo's offline layout, for any predictor and any number of tokens in a frame, with or without durations."""

    model: Transducer
    settings: ModelSettings
    features: FeatureSettings

    loader = "OfflineRecognizer.from_transducer"
    graphs = _TRANSDUCER_GRAPHS

    @cached_property
    def _conversion(self) -> NemoFeatures:
        return NemoFeatures(self.features, self.features.sample_rate / 2 + _THEIR_FEATURES.high_freq)

    def write(self, origin: Mapping[str, str], folder: Path) -> None:
        subsampling = subsampling_of(self.settings.model, self.features.dimension)
        facts = {"subsampling_factor": subsampling or 1, "sample_rate": self.features.sample_rate, **origin}
        write_nemo_graphs(self.model, self._conversion, self.settings.decode.blank_penalty, facts, folder)

    def check(self, graphs: Sequence[Graph]) -> None:
        check_nemo_graphs(self.model, self._conversion, self.settings.decode.blank_penalty, graphs)

    def caveats(self, symbols: list[str]) -> list[str]:
        return [_ESTIMATED_FEATURES]

    def tokens(self, symbols: list[str]) -> list[str]:
        return with_blank_last(symbols)

    def loader_arguments(self) -> dict[str, object]:
        return super().loader_arguments() | {"feature_dim": self._conversion.bins, "model_type": "nemo_transducer"}


@dataclass(frozen=True)
class CtcLayout(Layout):
    """icefall's offline layout of a CTC model."""

    model: CtcModel
    settings: ModelSettings

    loader = "OfflineRecognizer.from_zipformer_ctc"
    graphs = ("model",)

    @cached_property
    def _scores(self) -> CtcScores:
        cuts_silence = self.settings.features.outside_corpus().cuts_silence
        return CtcScores(self.model, self.settings.decode.blank_penalty, cuts_silence)

    def write(self, origin: Mapping[str, str], folder: Path) -> None:
        features = self.settings.features
        write_ctc_graph(self._scores, features.sample_rate, features.dimension, origin, folder / "model.onnx")

    def check(self, graphs: Sequence[Graph]) -> None:
        check_ctc_graph(self._scores, self.settings.features.dimension, graphs)

    def caveats(self, symbols: list[str]) -> list[str]:
        return _dropped_token_caveats(symbols)


@dataclass(frozen=True)
class NemoCtcLayout(Layout):
    """NeMo's offline layout of a CTC model, whose features are nearly Parakeet's."""

    model: CtcModel
    settings: ModelSettings
    features: FeatureSettings

    loader = "OfflineRecognizer.from_nemo_ctc"
    graphs = ("model",)

    @cached_property
    def _scores(self) -> NemoCtcScores:
        conversion = NemoFeatures(self.features, self.features.sample_rate / 2)
        return NemoCtcScores(self.model, conversion, self.settings.decode.blank_penalty)

    def write(self, origin: Mapping[str, str], folder: Path) -> None:
        subsampling = self.model.encoder.subsampling
        facts = {"subsampling_factor": subsampling, "sample_rate": self.features.sample_rate, **origin}
        write_nemo_ctc_graph(self._scores, facts, folder / "model.onnx")

    def check(self, graphs: Sequence[Graph]) -> None:
        check_nemo_ctc_graph(self._scores, graphs)

    def caveats(self, symbols: list[str]) -> list[str]:
        return [_ESTIMATED_FEATURES, *_dropped_token_caveats(symbols)]

    def loader_arguments(self) -> dict[str, object]:
        return super().loader_arguments() | {"feature_dim": self._scores.features.bins}


def layout_of(model: Transducer | CtcModel, settings: ModelSettings, features: FeatureSettings) -> Layout:
    """Return the layout for a model. NeMo's come last, since sherpa-onnx does not compute our features for them."""
    has_their_features = features.kind == _THEIR_FEATURES.kind and _has_their_band(features)
    if isinstance(model, CtcModel):
        return CtcLayout(model, settings) if has_their_features else NemoCtcLayout(model, settings, features)
    if streaming_encoder_of(model) and not online_obstacle(model, features):
        return OnlineTransducerLayout(model, settings, features)
    if has_their_features and _has_icefalls_head(model):
        return TransducerLayout(model, settings)
    return NemoTransducerLayout(model, settings, features)


def online_obstacle(model: nn.Module, features: FrontEndSettings) -> str | None:
    """Return why no export can stream this model, though its encoder does, or None if one can."""
    if not isinstance(model, Transducer) or not _has_icefalls_head(model):
        return "only a stateless transducer with model.monotonic=true and no durations is exported for streaming"
    if not isinstance(features, FeatureSettings) or features.kind != _THEIR_FEATURES.kind:
        return f"only a model with features.kind={_THEIR_FEATURES.kind} is exported for streaming"
    return None


def _has_icefalls_head(model: Transducer) -> bool:
    return isinstance(model.predictor, StatelessPredictor) and model.joint.monotonic and not model.joint.durations


def _has_their_band(features: FeatureSettings) -> bool:
    # sherpa-onnx states its highest frequency as an offset from half the sample rate.
    offset = features.upper_edge - features.sample_rate / 2
    return (features.low_freq, offset) == (_THEIR_FEATURES.low_freq, _THEIR_FEATURES.high_freq)


def _timestamp_caveats(settings: ModelSettings) -> list[str]:
    subsampling = subsampling_of(settings.model, settings.features.dimension)
    if subsampling and subsampling != 4:
        return [f"sherpa-onnx takes a frame for 40 ms, so multiply its timestamps by {subsampling / 4:g}"]
    return []


def _dropped_token_caveats(symbols: list[str]) -> list[str]:
    dropped = [symbol for symbol in ("SIL", "</s>") if symbol in symbols]
    return [f"sherpa-onnx leaves the token {symbol} out of its transcripts" for symbol in dropped]
