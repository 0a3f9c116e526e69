"""Classifiers saved by `torch.export`."""

from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from cfx_dist.classifiers.classifier import Network, size_hints

_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten.reshape.default, torch.ops.aten._unsafe_view.default)


def open_program(path: Path, fingerprint: str, device: torch.device) -> Network:
    with path.open("rb") as stream:
        program = move_to_device_pass(torch.export.load(stream), device)
    module: Any = program.module(check_guards=False)
    module.validate_inputs = False
    example = next(node for node in module.graph.nodes if node.op == "placeholder").meta["val"]
    if isinstance(batch := example.shape[0], int):
        # Exported for one batch size, which is written into its reshapes.
        for node in module.graph.nodes:
            if node.target in _RESHAPES and node.args[0].op != "get_attr" and node.meta["val"].shape[:1] == (batch,):
                node.args = (node.args[0], [-1, *node.meta["val"].shape[1:]])
        module.recompile()
    for part in module.modules():
        part.training = False  # `.eval()` raises
    return Network(module, fingerprint, size_hints([side if isinstance(side, int) else 0 for side in example.shape]))
