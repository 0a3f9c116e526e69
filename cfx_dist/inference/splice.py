"""Puts a classifier's ONNX graph in the place of each marker in a generator's graph."""

from typing import Any

import onnx
from onnx import compose, helper, version_converter

from cfx_dist.classifiers.onnx_batches import default_opset

DOMAIN = "cfx"
PLACEHOLDER = f"{DOMAIN}::Classifier"


def splice(model: Any, network: Any) -> Any:
    import onnx_ir as ir
    from onnx_ir.passes import common

    if default_opset(network) != default_opset(model):
        network = version_converter.convert_version(network, default_opset(model))
    nodes = []
    for number, node in enumerate(model.graph.node):
        if node.domain != DOMAIN:
            nodes.append(node)
            continue
        part = compose.add_prefix_graph(network.graph, f"classifier{number}/")
        model.graph.initializer.extend(part.initializer)
        nodes += [
            helper.make_node("Identity", [node.input[0]], [part.input[0].name]),
            *part.node,
            helper.make_node("Flatten", [part.output[0].name], [node.output[0]], axis=1),
        ]
    spliced = onnx.ModelProto()
    spliced.CopyFrom(model)
    del spliced.graph.node[:], spliced.opset_import[:]
    spliced.graph.node.extend(nodes)
    domains = {entry.domain: entry for entry in (*network.opset_import, *model.opset_import)}
    spliced.opset_import.extend(entry for domain, entry in domains.items() if domain not in (DOMAIN, "ai.onnx"))
    spliced.functions.extend(network.functions)
    # Both copies of the classifier share one set of weights.
    return ir.to_proto(common.DeduplicateHashedInitializersPass()(ir.from_proto(spliced)).model)
