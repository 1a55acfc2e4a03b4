"""Runs exported graphs in ONNX Runtime, and measures how far their outputs lie from torch's."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

import onnxruntime
import torch
from torch import Tensor

from asr.errors import UserError
from asr.export.tracing import weights_file


class Graph(ABC):
    """An exported graph in ONNX Runtime. A subclass stands for one precision, and judges the differences from torch.

    Attributes:
        suffix: The end of the names of such files.
        metadata: The facts that the file records.
    """

    suffix: ClassVar[str]

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # fatal errors only, since any other is raised and reported here
        self._name = path.name
        # onnxruntime takes only paths that are valid Unicode, but needs one to find separate weights.
        source = path if weights_file(path).exists() else path.read_bytes()
        try:
            self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no other base in common
            reason = str(error).splitlines()[0]
            raise UserError(f"onnxruntime cannot load {path.name} ({reason}), so nothing was exported.") from None
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        self._shape = tuple(inputs[0].shape)
        feed = {slot.name: value.numpy() for slot, value in zip(self._session.get_inputs(), inputs, strict=False)}
        try:
            return [torch.from_numpy(output) for output in self._session.run(None, feed)]
        except Exception as error:
            raise self._error(f"fails ({str(error).splitlines()[0]})") from None

    def compare(self, found: Tensor, expected: Tensor) -> None:
        """Compare the graph's output `found` with torch's. Shapes and whole numbers must be equal."""
        if found.shape != expected.shape:
            raise self._error(f"gives the shape {tuple(found.shape)} for torch's {tuple(expected.shape)}")
        if not expected.is_floating_point():
            if not found.equal(expected):
                raise self._error(f"differs from torch, with {found.tolist()} for {expected.tolist()},")
        elif found.numel():
            self._compare_values(found, expected)

    @abstractmethod
    def _compare_values(self, found: Tensor, expected: Tensor) -> None:
        """Take note of the difference between two outputs of one shape."""

    @abstractmethod
    def accepted_difference(self) -> float:
        """Return the difference from torch over all comparisons, or raise `UserError` if it is too large."""

    def _error(self, fault: str) -> UserError:
        return UserError(
            f"{self._name} {fault} on an input of shape {self._shape}, so nothing was exported. "
            "An encoder of your own must not branch on its input's size, nor let padding reach its result."
        )


class Float32Graph(Graph):
    """A graph of which every value must be near torch's, as a fraction of the largest value."""

    suffix = ".onnx"
    _TOLERANCE = 1e-3  # rounding errors are about a thousandth of this
    _worst = 0.0

    def _compare_values(self, found: Tensor, expected: Tensor) -> None:
        difference = float((found - expected).abs().max() / expected.abs().max().clamp(min=1))
        if not difference <= self._TOLERANCE:  # NaN fails too
            raise self._error(f"differs from torch by {difference:.2g} of the largest value")
        self._worst = max(self._worst, difference)

    def accepted_difference(self) -> float:
        return self._worst


class Int8Graph(Graph):
    """A graph that is judged by the root mean square of all its errors, as a fraction of that of torch's values.

    On noise, a deep model magnifies the rounding in a few frames, so the largest error says little.
    """

    suffix = ".int8.onnx"
    _TOLERANCE = 0.3
    _squared_errors = 0.0
    _squared_values = 1e-30

    def _compare_values(self, found: Tensor, expected: Tensor) -> None:
        self._squared_errors += float((found - expected).square().sum())
        self._squared_values += float(expected.square().sum())

    def accepted_difference(self) -> float:
        difference = float((self._squared_errors / self._squared_values) ** 0.5)
        if not difference <= self._TOLERANCE:  # NaN fails too
            raise UserError(
                f"{self._name} differs from torch by {difference:.0%}, so nothing was exported. "
                "This model does not bear 8 bits: export it without --int8."
            )
        return difference
