"""Classifiers saved by `torch.export`."""

import io
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from cfx_dist.classifiers.classifier import Network, size_hints

_CUDA = re.compile(rb'\{"type": "cuda", "index": \w+\}')
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten.reshape.default, torch.ops.aten._unsafe_view.default)


def _on_cpu(path: Path) -> io.BytesIO:
    """The archive, saying `cpu` wherever it names a GPU. Loading puts each tensor on its saved device first."""
    with zipfile.ZipFile(path) as saved:
        members = {name: saved.read(name) for name in saved.namelist()}
    graphs = [name for name in members if name.endswith(".json") and _CUDA.search(members[name])]
    if not graphs:
        return io.BytesIO(path.read_bytes())
    members |= {name: _CUDA.sub(b'{"type": "cpu", "index": null}', members[name]) for name in graphs}
    members |= {name: b"" for name in members if "/sample_inputs/" in name}  # pickled on the GPU, and not needed
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as rewritten:
        for name, content in members.items():
            rewritten.writestr(name, content)
    stream.seek(0)
    return stream


def open_program(path: Path, fingerprint: str, device: torch.device) -> Network:
    program = move_to_device_pass(torch.export.load(_on_cpu(path)), device)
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
    sides = [side if isinstance(side, int) else 0 for side in example.shape]
    return Network(module, fingerprint, size_hints(sides), hashed_whole=True)
