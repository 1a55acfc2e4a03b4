"""sherpa-onnx's two offline layouts: a stateless transducer in three graphs, and a CTC model in one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from torch import nn

from asr.export.check import check_ctc_graph, check_graphs
from asr.export.onnx_graphs import CtcScores, write_ctc_graph, write_graphs
from asr.models.ctc import CtcModel
from asr.models.transducer import StatelessPredictor, Transducer, subsampling_of
from asr.settings import ModelSettings


class Layout(ABC):
    """The ONNX files of one kind of model.

    Attributes:
        loader: The method of `sherpa_onnx.OfflineRecognizer` that loads them.
        graphs: The name of each file, by the argument of that method.
    """

    loader: ClassVar[str]
    graphs: ClassVar[dict[str, str]]

    def obstacles(self) -> list[str]:
        """Return the reasons why sherpa-onnx cannot run this model."""
        return []

    @abstractmethod
    def write_and_check(self, origin: Mapping[str, str], folder: Path) -> float:
        """Write the graphs with `origin` among their metadata, and return their largest difference from torch."""

    @abstractmethod
    def caveats(self, symbols: list[str]) -> list[str]:
        """Return the ways in which sherpa-onnx's results will differ from ours. `symbols` are the model's tokens."""

    def loader_arguments(self) -> dict[str, object]:
        """Return what the loader needs beside the files and the features."""
        return {}


@dataclass(frozen=True)
class TransducerLayout(Layout):
    model: Transducer
    settings: ModelSettings

    loader = "from_transducer"
    graphs: ClassVar = {"encoder": "encoder.onnx", "decoder": "decoder.onnx", "joiner": "joiner.onnx"}

    def obstacles(self) -> list[str]:
        reasons = []
        if not isinstance(self.model.predictor, StatelessPredictor):
            reasons.append("its predictor has a state, as an LSTM does, and sherpa-onnx passes on only the last tokens")
        if not self.model.joint.monotonic:
            reasons.append(
                "it may emit several tokens in a frame (model.monotonic=false), and sherpa-onnx would drop all but one"
            )
        return reasons

    def write_and_check(self, origin: Mapping[str, str], folder: Path) -> float:
        features = self.settings.features
        write_graphs(self.model, features, origin, folder)
        return check_graphs(self.model, features.dimension, folder)

    def caveats(self, symbols: list[str]) -> list[str]:
        subsampling = subsampling_of(self.settings.model, self.settings.features.dimension)
        if subsampling and subsampling != 4:
            return [f"sherpa-onnx takes a frame for 40 ms, so multiply its timestamps by {subsampling / 4:g}"]
        return []

    def loader_arguments(self) -> dict[str, object]:
        penalty = self.settings.decode.blank_penalty
        return {"blank_penalty": penalty} if penalty else {}


@dataclass(frozen=True)
class CtcLayout(Layout):
    model: CtcModel
    settings: ModelSettings

    loader = "from_zipformer_ctc"
    graphs: ClassVar = {"model": "model.onnx"}

    def write_and_check(self, origin: Mapping[str, str], folder: Path) -> float:
        features = self.settings.features
        scores = CtcScores(self.model, self.settings.decode.blank_penalty, features.outside_corpus().cuts_silence)
        path = folder / self.graphs["model"]
        write_ctc_graph(scores, features.sample_rate, features.dimension, origin, path)
        return check_ctc_graph(scores, features.dimension, path)

    def caveats(self, symbols: list[str]) -> list[str]:
        dropped = [symbol for symbol in ("SIL", "</s>") if symbol in symbols]
        return [f"sherpa-onnx leaves the token {symbol} out of its transcripts" for symbol in dropped]


def layout_of(model: nn.Module, settings: ModelSettings) -> Layout | None:
    """Return the layout that holds a model, or None if there is none."""
    if isinstance(model, Transducer):
        return TransducerLayout(model, settings)
    return CtcLayout(model, settings) if isinstance(model, CtcModel) else None
