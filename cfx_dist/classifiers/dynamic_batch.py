"""Makes an ONNX classifier take a batch of any size. Models here have one float32 input and one output."""

import copy
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, parser

from cfx_dist.ort import start_session

LEAST_OPSET = 13
# The images, repeated up to a whole number of groups; then the model on each group; then the rows that were asked for.
_WRAPPER = """
wrapper (float[1] {images}) => (float[1] {scores})
<int64 zero = {{0}}, int64 one = {{1}}, int64 size = {{{size}}}, int64[2] by_group = {{-1, {size}}},
 int64[1] first_axis = {{0}}, int64[1] rest = {{-1}}>
{{
    shape = Shape({images})
    count = Gather(shape, zero)
    last = Sub(count, one)
    full_groups = Div(last, size)
    group_count = Add(full_groups, one)
    padded_count = Mul(group_count, size)
    places = Range(zero, padded_count, one)
    rows = Mod(places, count)
    grouped_rows = Reshape(rows, by_group)
    groups = Gather({images}, {rows})
    group_scores = Scan <num_scan_inputs = 1> (groups)
    row_count = Unsqueeze(padded_count, first_axis)
    flat_shape = Concat <axis = 0> (row_count, rest)
    padded_scores = Reshape(group_scores, flat_shape)
    asked = Range(zero, count, one)
    {scores} = Gather(padded_scores, asked)
}}
"""


def default_opset(model: Any) -> int:
    return int(next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")))


def scores_of(model: Any, images: np.ndarray) -> np.ndarray | None:
    """None if the model fails on them."""
    try:
        return start_session(model.SerializeToString(), None, 1).run(None, {model.graph.input[0].name: images})[0]
    except Exception:  # ONNX Runtime's errors share no other base
        return None


def matches(model: Any, images: np.ndarray, expected: np.ndarray) -> bool:
    """Whether the model gives `expected`, with a row for each image."""
    found = scores_of(model, images)
    if found is None or found.shape[:1] != (len(images),) or found.size != expected.size:
        return False
    return np.allclose(found.ravel(), expected.ravel(), atol=0.02 * np.abs(expected).max(), equal_nan=True)


def with_free_reshapes(model: Any, batch: int) -> Any:
    """A copy in which each Reshape to `batch` rows keeps the rows that it is given."""
    model = copy.deepcopy(model)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants and node.input[0] not in constants:
            shape = numpy_helper.to_array(constants[node.input[1]])
            if shape[:1].tolist() == [batch]:  # 0 means "as it was"
                node.input[1] = f"{node.output[0]}_free_shape"
                graph.initializer.append(numpy_helper.from_array(np.array([0, *shape[1:]]), node.input[1]))
                del node.attribute[:]
    return model


def in_groups(model: Any, size: int) -> Any:
    """A model that runs `model` on `size` images at a time, for one that takes no other number."""
    return _wrapped(model, size, scan=True)


def without_single_batches(model: Any) -> Any:
    """A model that gives `model` an even number of images, for one that squeezes the batch axis of a single image."""
    return _wrapped(model, 2, scan=False)


def _wrapped(model: Any, size: int, scan: bool) -> Any:
    if default_opset(model) < LEAST_OPSET:
        model = onnx.version_converter.convert_version(model, LEAST_OPSET)
    images, scores = model.graph.input[0], model.graph.output[0]
    text = _WRAPPER.format(images=images.name, scores=scores.name, size=size, rows="grouped_rows" if scan else "rows")
    graph, inner = parser.parse_graph(text), compose.add_prefix_graph(model.graph, "inner/")
    del inner.value_info[:]
    nodes = list(graph.node)
    place = next(number for number, node in enumerate(nodes) if node.op_type == "Scan")
    if scan:
        for end in (inner.input[0], inner.output[0]):
            end.type.tensor_type.ClearField("shape")
        nodes[place].attribute.append(helper.make_attribute("body", inner))
    else:
        graph.initializer.extend(inner.initializer)
        nodes[place : place + 1] = [
            helper.make_node("Identity", ["groups"], [inner.input[0].name]),
            *inner.node,
            helper.make_node("Identity", [inner.output[0].name], ["group_scores"]),
        ]
    output = helper.make_tensor_value_info(scores.name, onnx.TensorProto.FLOAT, ["batch", None])
    whole = helper.make_graph(nodes, "classifier", [images], [output], list(graph.initializer))
    return helper.make_model(
        whole, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
    )
