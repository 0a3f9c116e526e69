"""The computation that is exported, as a torch module, and an engine that runs it without exporting."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfx_dist.data.transforms import to_bytes, to_float
from cfx_dist.inference.engine import Generation, in_batches
from cfx_dist.methods.base import Generator
from cfx_dist.methods.targets import gather

BATCH = 64


class CounterfactualGraph(nn.Module):
    """`classifier` gives the log-odds of float images."""

    def __init__(self, generator: Generator, classifier: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.generator, self.classifier, self.readout = generator, classifier, generator.classifier.readout

    def forward(self, image: Tensor, target: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        """The file's OUTPUTS, then its INNER values, and its MARKS if it has them."""
        t0 = self.classifier(to_float(image))
        before = self.readout.to_value(t0)
        counterfactual, edit, goal, moved, *marks = self.redraw(image, target, output, t0, before)
        t = self.classifier(to_float(counterfactual))
        return counterfactual, edit, before, self.readout.to_value(t), t0, t, goal, moved, *marks

    def aim(self, target: Tensor, output: Tensor, t0: Tensor, before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-odds to ask for, the output that moves, and whether a flip is asked for."""
        targets, flip = self.generator.targets, target.isnan()
        if self.readout.kind != "regression":
            flip = flip | (target < 0)
        target = target.masked_fill(flip, 0.5)
        t1 = targets.towards(t0, output, gather(self.readout.from_value(target[:, None]), output))
        # Near 0 and 1 a probability no longer pins its log-odds down, so "no change" is recognised by the value.
        same = (target - gather(before, output)).abs() <= 1e-6 * self.readout.unit[output] + 1e-6 * target.abs()
        flipped, runner_up = targets.flip(t0, output)
        t1 = torch.where(flip[:, None], flipped, torch.where(same[:, None], t0, t1))
        return t1, torch.where(flip, runner_up, output), flip

    def redraw(self, image: Tensor, target: Tensor, output: Tensor, t0: Tensor, before: Tensor) -> tuple[Tensor, ...]:
        x, (t1, moved, _) = to_float(image), self.aim(target, output, t0, before)
        edit, *marks = self.generator.edits(x, t0, t1, moved)
        redrawn = x + edit
        if x.ndim == 2:
            return redrawn, redrawn - x, gather(t1, moved), moved
        redrawn = redrawn.clamp(0, 1)
        marks = [marks[0].permute(0, 2, 3, 1), marks[1]] if marks else []
        return to_bytes(redrawn), (redrawn - x).permute(0, 2, 3, 1), gather(t1, moved), moved, *marks


class GeneratorGraph(CounterfactualGraph):
    """For a classifier that cannot go into the file: its prediction is an input."""

    def forward(self, image: Tensor, target: Tensor, output: Tensor, before: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return self.redraw(image, target, output, self.readout.from_value(before), before)


@torch.no_grad()
def on_images(network: Callable[..., Tensor], device: torch.device, *images: np.ndarray, size: int = BATCH) -> Any:
    """Any function of float images, on 8-bit ones."""

    def one_batch(*batches: np.ndarray) -> np.ndarray:
        return network(*(to_float(torch.tensor(batch, device=device)) for batch in batches)).cpu().numpy()

    return in_batches(one_batch, size, *images)


class TorchEngine:
    """Float32 throughout, as the exported file is."""

    def __init__(self, generator: Generator) -> None:
        self.generator, self.outputs = generator, generator.classifier.outputs
        self.clipping_limit, self.batch_size = generator.clipping_limit, BATCH
        self.graph, self.device = CounterfactualGraph(generator, generator.classifier), generator.targets.scale.device

    def run(self, network: Callable[[Tensor], Tensor], images: np.ndarray) -> np.ndarray:
        return on_images(network, self.device, images)

    def predict_log_odds(self, images: np.ndarray) -> np.ndarray:
        return self.run(self.generator.classifier, images)

    @torch.no_grad()
    def generate(self, images: np.ndarray, target: np.ndarray, output: np.ndarray) -> Generation:
        def one_batch(*arrays: np.ndarray) -> Generation:
            values = self.forward(*(torch.tensor(array, device=self.device) for array in arrays))
            return Generation(*(value.cpu().numpy() for value in values))

        return in_batches(one_batch, self.batch_size, images, target.astype(np.float32), output)

    def forward(self, image: Tensor, target: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        """The fields of a Generation."""
        counterfactuals, edits, _, _, *inner = self.graph(image, target, output)
        return counterfactuals, edits, *inner

    def seconds_for_an_image(self, timed: Callable[[TorchEngine], float]) -> float:
        """How long `generate` takes. `timed` measures that of any engine."""
        return timed(self)


@singledispatch
def engine_for(generator: Generator) -> TorchEngine:
    return TorchEngine(generator)
