"""Rewrites the affine layers of an exported graph so that they compute in 8 bits.

onnxruntime's own quantiser holds several copies of the weights, and gives a whole batch one scale, so that a loud
clip would change the words of the others. Here each frame has its own scale, and one matrix is in memory at a time.
"""

import copy
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper
from onnx.helper import get_attribute_value, make_node

_LARGEST_WEIGHT = 63  # with more, the sums overflow on an x86 CPU without VNNI
_LARGEST_INPUT = 127
_LEAST_SCALE = 1e-20  # for a frame or a row of weights that is all zeros
_CONSTANTS: dict[str, np.ndarray] = {
    "int8/largest": np.array(_LARGEST_INPUT, np.float32),
    "int8/least": np.array(_LEAST_SCALE, np.float32),
    "int8/one": np.array(1, np.float32),
    "int8/zero_point": np.array(_LARGEST_INPUT + 1, np.uint8),
}


def write_int8(source: Path, path: Path) -> None:
    """Write a copy of the graph in `source` whose affine layers compute in int8. It needs no audio for calibration."""
    model = onnx.load(source, load_external_data=False)
    graph = model.graph
    matrices = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 2}
    nodes: list[NodeProto] = []
    for node in graph.node:
        if not _is_affine(node) or node.input[1] not in matrices:
            nodes.append(node)
            continue
        # Reading a tensor leaves its data in the message, so a copy is read and dropped.
        weights = numpy_helper.to_array(copy.deepcopy(matrices[node.input[1]]), str(source.parent))
        is_transposed = _attributes(node).get("transB")
        graph.initializer.extend(_rounded(weights.T if is_transposed else weights, node.output[0]))
        nodes += _in_int8(node)
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in _CONSTANTS.items())
    del graph.node[:]
    graph.node.extend(nodes)
    _drop_unused_initializers(graph)
    onnx.load_external_data_for_model(model, str(source.parent))
    onnx.save(model, path)


def _attributes(node: NodeProto) -> dict[str, object]:
    return {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}


def _is_affine(node: NodeProto) -> bool:
    """Return whether a node multiplies its first input by its second, and at most adds a third."""
    if node.op_type != "Gemm":
        return bool(node.op_type == "MatMul")
    given = _attributes(node)
    return given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")


def _rounded(weights: np.ndarray, name: str) -> list[TensorProto]:
    """Return weights (inputs, outputs) as whole numbers, and the scale of each output."""
    scales = np.maximum(np.abs(weights).max(0) / _LARGEST_WEIGHT, _LEAST_SCALE)
    levels = np.rint(weights / scales).astype(np.int8)
    return [numpy_helper.from_array(levels, f"{name}/weights"), numpy_helper.from_array(scales, f"{name}/scales")]


def _in_int8(node: NodeProto) -> list[NodeProto]:
    """Return the nodes that stand in for an affine one. They read the tensors that `_rounded` makes for it."""
    x, _, *bias = node.input
    name = node.output[0]
    nodes: list[NodeProto] = []

    def apply(operator: str, *inputs: str, **attributes: object) -> str:
        output = f"{name}/{len(nodes)}"
        nodes.append(make_node(operator, inputs, [output], **attributes))  # type: ignore[arg-type]
        return output

    largest = apply("ReduceMax", apply("Abs", x), axes=[-1])
    scale = apply("Max", apply("Div", largest, "int8/largest"), "int8/least")
    levels = apply("QuantizeLinear", apply("Div", x, scale), "int8/one", "int8/zero_point")
    sums = apply("MatMulInteger", levels, f"{name}/weights", "int8/zero_point")
    product = apply("Mul", apply("Cast", sums, to=TensorProto.FLOAT), f"{name}/scales")
    product = apply("Mul", product, scale)
    if bias:
        apply("Add", product, *bias)
    nodes[-1].output[0] = name
    return nodes


def _drop_unused_initializers(graph: onnx.GraphProto) -> None:
    used = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
