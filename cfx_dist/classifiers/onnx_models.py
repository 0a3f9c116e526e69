"""Classifiers in ONNX files: converted to torch for their gradient where that is faithful, and otherwise run as is."""

import contextlib
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfx_dist import console
from cfx_dist.classifiers.classifier import Network, size_hints
from cfx_dist.classifiers.runtime import choose_gpu, open_session, start_session
from cfx_dist.errors import UserError

GPU_BATCH = 64


class _Session(nn.Module):
    """Runs on the device of its input."""

    def __init__(self, graph: bytes) -> None:
        super().__init__()
        self.graph = graph
        self.sessions = {"cpu": start_session(graph, None, torch.get_num_threads())}

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        if x.device.type not in self.sessions:
            gpu = choose_gpu("auto", x.device.index)
            self.sessions[x.device.type] = open_session(self.graph, gpu, GPU_BATCH, torch.get_num_threads())
        (scores,) = self.sessions[x.device.type].run(["cfx_scores"], {"cfx_images": x.detach().cpu().numpy()})
        return torch.from_numpy(scores).to(x.device)


def open_onnx(path: Path, fingerprint: str) -> Network:
    import onnx

    model = onnx.load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        names = ", ".join(value.name for value in inputs)
        raise UserError(f"classifier={path} has the inputs {names}. A classifier takes the images and nothing else.")
    sides = _standardise(model, inputs[0])
    graph = model.SerializeToString()
    return Network(_Session(graph), fingerprint, size_hints(sides), differentiable=False, onnx=graph)


def _standardise(model: Any, image: Any) -> list[int]:
    """Make `model` take float32 NCHW at any batch size and give one float32 output. Returns the input's shape."""
    from onnx import TensorProto, helper, numpy_helper

    graph = model.graph
    sides = [dimension.dim_value for dimension in image.type.tensor_type.shape.dim]
    if sides[0]:
        constants = {tensor.name: tensor for tensor in graph.initializer}
        constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
        for node in graph.node:
            if node.op_type == "Reshape" and node.input[1] in constants and node.input[0] not in constants:
                shape = numpy_helper.to_array(constants[node.input[1]])
                if shape[0] == sides[0]:  # the fixed batch size becomes 0, which means "as it was"
                    node.input[1] = f"{node.output[0]}_free_shape"
                    graph.initializer.append(numpy_helper.from_array(np.array([0, *shape[1:]]), node.input[1]))
                    del node.attribute[:]
    order = list(range(len(sides)))
    if len(sides) == 4 and sides[3] in (1, 3) and sides[1] not in (1, 3):
        order, sides = [0, 2, 3, 1], [sides[0], sides[3], sides[1], sides[2]]
    graph.node.insert(0, helper.make_node("Cast", ["cfx_ordered"], [image.name], to=image.type.tensor_type.elem_type))
    graph.node.insert(0, helper.make_node("Transpose", ["cfx_images"], ["cfx_ordered"], perm=order))
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
    scores = next((value for value in graph.output if value.type.tensor_type.elem_type in floats), graph.output[0])
    graph.node.append(helper.make_node("Cast", [scores.name], ["cfx_scores"], to=TensorProto.FLOAT))
    del graph.input[:], graph.output[:], graph.value_info[:]
    free = ["batch", *(side or None for side in sides[1:])]
    graph.input.append(helper.make_tensor_value_info("cfx_images", TensorProto.FLOAT, free))
    graph.output.append(helper.make_tensor_value_info("cfx_scores", TensorProto.FLOAT, None))
    model.ir_version = max(model.ir_version, 4)
    return sides


def convert_for_gradients(network: Network, prepared: Tensor) -> None:
    """Swap in a torch version of the network, if one can be made that gives the same answers for `prepared`.

    They are compared on the CPU, so that the driver and every worker, whatever its card, decide alike.
    """
    import onnx

    assert network.onnx is not None
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()), torch.enable_grad():
            from onnx2pytorch import ConvertModel

            converted = ConvertModel(onnx.load_from_string(network.onnx), experimental=True).eval()
            scores, original = _with_gradient(converted, prepared.cpu()), network.module(prepared.cpu())
            if scores.shape == original.shape and torch.allclose(scores, original, atol=1e-2, rtol=1e-2):
                network.module = converted if prepared.is_cpu else _on_gpu(converted, prepared)
                network.differentiable = True
        reason = "its conversion to torch gives other answers than the original"
    except Exception as error:  # the converter fails in many ways on operators that it lacks
        reason = f"it cannot be converted to torch ({type(error).__name__}: {str(error)[:80]})"
    if network.differentiable:
        warnings.filterwarnings("ignore", module="onnx2pytorch")  # about its own code, on every call
    else:
        console.say(f"The ONNX classifier has no usable gradient: {reason}. A student network will supply one.")


def _with_gradient(converted: nn.Module, x: Tensor) -> Tensor:
    x = x.detach().clone().requires_grad_()
    scores = converted(x)
    torch.autograd.grad(scores.sum(), x)
    return scores


def _on_gpu(converted: nn.Module, x: Tensor) -> nn.Module:
    """Shapes stay on the CPU where the model allows it: the host reads each one, and would wait for the GPU."""
    from onnx2pytorch.operations import Shape

    hooks = []
    for module in converted.to(x.device).modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.dtype == torch.int64:
                setattr(module, name, buffer.cpu())
        if isinstance(module, Shape):  # It answers on the device of its input, so it is given a stand-in.
            hooks.append(module.register_forward_pre_hook(lambda _, given: torch.empty(()).expand(given[0].shape)))
    try:
        _with_gradient(converted, x)
    except RuntimeError:
        for hook in hooks:
            hook.remove()
        _with_gradient(converted.to(x.device), x)
    return converted
