"""Traces a module into an ONNX file."""

import io
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from asr import __version__
from asr.errors import UserError

FORMAT = 1
WRITTEN_BY = "written by asr"
_OPSET = 17
_MOST_BYTES_INSIDE = 2**31 - 2**28  # an ONNX file holds at most 2 GiB, and needs room for the graph


def weights_file(graph: Path) -> Path:
    """Return the file that holds a graph's weights if they do not fit into the graph's own."""
    return graph.with_suffix(".weights")


def write_graph(
    part: nn.Module,
    inputs: tuple[Tensor, ...],
    axes: dict[str, dict[int, str]],
    metadata: Mapping[str, object],
    path: Path,
    classes: int | None = None,
) -> None:
    """Trace and save one graph.

    Args:
        part: The module, in evaluation mode.
        inputs: An example of its arguments.
        axes: The names of the inputs and then of the outputs, each with its dynamic dimensions.
        metadata: The facts that the file records.
        path: The file to write.
        classes: The last dimension of the first output. Where sherpa-onnx reads it, tracing must not leave it open.
    """
    is_large = sum(tensor.nbytes for tensor in part.state_dict().values()) > _MOST_BYTES_INSIDE
    try:
        graph = _traced_on_disk(part, inputs, axes, path.parent) if is_large else _traced(part, inputs, axes)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"the {path.stem} uses something that ONNX lacks: {reason}") from None
    metadata = {**metadata} | {"version": FORMAT, "comment": f"{WRITTEN_BY} {__version__}"}
    onnx.helper.set_model_props(graph, {key: str(value) for key, value in metadata.items()})
    if classes is not None:
        graph.graph.output[0].type.tensor_type.shape.dim[-1].dim_value = classes
    if is_large:
        onnx.save(graph, path, save_as_external_data=True, location=weights_file(path).name)
        weights_file(path).chmod(path.stat().st_mode)  # onnx lets only the owner read it
        onnx.checker.check_model(path)
    else:
        onnx.checker.check_model(graph)
        onnx.save(graph, path)


def _traced(part: nn.Module, inputs: tuple[Tensor, ...], axes: dict[str, dict[int, str]]) -> onnx.ModelProto:
    traced = io.BytesIO()
    _trace(part, inputs, axes, traced)
    return onnx.load_from_string(traced.getvalue())


def _traced_on_disk(
    part: nn.Module, inputs: tuple[Tensor, ...], axes: dict[str, dict[int, str]], folder: Path
) -> onnx.ModelProto:
    """Trace a graph of any size. Beyond 2 GiB, torch needs a folder, since it writes a file for each tensor."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        traced = str(Path(name, "graph.onnx"))
        _trace(part, inputs, axes, traced)
        return onnx.load(traced)


def _trace(
    part: nn.Module, inputs: tuple[Tensor, ...], axes: dict[str, dict[int, str]], target: io.BytesIO | str
) -> None:
    names = list(axes)
    # Tracing needs no onnxscript and takes a second. The checks catch what a trace can get wrong.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            part, inputs, target, input_names=names[: len(inputs)], output_names=names[len(inputs) :],  # type: ignore[arg-type]
            dynamic_axes=axes, opset_version=_OPSET, dynamo=False,
        )  # fmt: skip
