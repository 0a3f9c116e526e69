"""Where models compute: their precision, and moving them with the parts that `Module.to` leaves behind."""

from typing import Any

import torch
from torch import Tensor, nn


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, precision, enabled=precision != torch.float32)


def move(model: nn.Module, device: torch.device) -> nn.Module:
    """`model` on `device`, with its plain tensor attributes and the devices that a TorchScript trace wrote down."""
    for module in model.to(device).modules():
        if isinstance(module, torch.jit.ScriptModule):
            _rewrite_devices(module._c, device)
            continue
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                setattr(module, name, value.to(device))
    return model


def _rewrite_devices(script: Any, device: torch.device) -> None:
    for method in script._method_names():
        for node in script._get_method(method).graph.findAllNodes("prim::Constant"):
            if node.output().type().kind() == "DeviceObjType":
                node.s_("value", str(device))
