"""Small networks that imitate the classifier: surrogates that confirm flips, or a student that supplies gradients."""

import math
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfx_dist.config.methods import DistillationSettings
from cfx_dist.data.loader import Batch
from cfx_dist.data.transforms import blur, to_bytes, to_float
from cfx_dist.methods.base import Method, Task, Tensors, TrainingData
from cfx_dist.methods.targets import sampling_weights
from cfx_dist.nets.backbones import Preprocess, build_network

LIMIT = 6.0
BLUR_PER_PIXEL_OF_WIDTH = 1 / 64
NOISE = 0.05
COMPOSITES, COMPOSITE_BYTES, COMPOSITE_BATCH = 4096, 2**28, 64  # the most that are made, once
COMPOSITE_GRID, COMPOSITE_EDGE = 4, 0.25


class Distillation(Method):
    """Both roles see images that are mixed in pairs, blurred and noised.

    Surrogates are given the predictions for the clean images, so they learn what survives such damage and none of
    the classifier's quirks. A student is given the predictions for the damaged images themselves.

    Half of what surrogates see is composites of two images, with the classifier's own predictions for those. From real
    images alone they would also learn whatever merely goes with a prediction, such as a mark that it ignores.
    """

    def __init__(self, settings: DistillationSettings, task: Task) -> None:
        super().__init__(task, settings.augment)
        assert task.classifier is not None
        self.classifier, self.role = task.classifier, settings.role
        width = len(task.classifier.outputs.names)
        designs = settings.networks if len(task.shape) == 3 else ["mlp"] * len(settings.networks)
        shape, self.shrink = list(task.shape), Preprocess()
        if len(shape) == 3 and 0 < settings.size < max(shape[:2]):
            shape[:2] = (max(round(side * settings.size / max(task.shape[:2])), 1) for side in task.shape[:2])
            self.shrink.size = tuple(shape[:2])
        self.composite_count = min(COMPOSITES, COMPOSITE_BYTES // math.prod(shape), 8 * settings.steps)
        self.networks = nn.ModuleDict()
        for name, design in zip(settings.networks, designs, strict=True):
            self.networks[name] = network = build_network(design, shape, width)
            if self.shrink.size:
                self.networks[name] = nn.Sequential(self.shrink, network)

    def setup(self, data: TrainingData) -> TrainingData:
        self.log_odds = data.log_odds.clamp(-LIMIT, LIMIT)
        data = replace(data, sampling_weights=sampling_weights(self.classifier.outputs, data.log_odds))
        self.composites = self._composites(data) if self.role == "twins" and len(self.task.shape) == 3 else None
        return data

    def _composites(self, data: TrainingData) -> tuple[Tensor, Tensor]:
        """Images as the surrogates see them, and their log-odds."""
        count = min(data.setup_rows or self.composite_count, self.composite_count)
        batches, parts = data.train.endless(data.sampling_weights, COMPOSITE_BATCH, 0, 0, 0), []
        for batch in islice(batches, math.ceil(count / COMPOSITE_BATCH)):
            x = to_float(batch.images)
            noise = torch.randn(len(x), 1, COMPOSITE_GRID, COMPOSITE_GRID, device=x.device)
            mask = (F.interpolate(noise, x.shape[2:], mode="bicubic") / COMPOSITE_EDGE + 0.5).clamp(0, 1)
            x = torch.lerp(x, x.roll(1, 0), mask)
            parts.append((to_bytes(self._shrunk(x)), self.task.predict(x).nan_to_num().clamp(-LIMIT, LIMIT)))
        images, log_odds = zip(*parts, strict=True)
        return torch.cat(images), torch.cat(log_odds)

    def _shrunk(self, x: Tensor) -> Tensor:
        return self.shrink(x) if self.shrink.size else x

    def prepare(self, batch: Batch) -> Tensors:
        x, log_odds = self._shrunk(to_float(batch.images)), self.log_odds[batch.rows]
        if self.composites:
            images, predictions = self.composites
            drawn = torch.randint(len(images), (len(x) // 2,), device=x.device)
            x[: len(drawn)], log_odds[: len(drawn)] = to_float(images[drawn]), predictions[drawn]
        x = self.augmented(x)
        share, softness, noise = torch.rand(3, len(x), device=x.device)
        each = (-1, *[1] * (x.ndim - 1))
        x = torch.lerp(x, x.roll(1, 0), share.view(each))
        if x.ndim == 4:
            x = blur(x, softness * BLUR_PER_PIXEL_OF_WIDTH * x.shape[3])
            x = (x + NOISE * noise.view(each) * torch.randn_like(x)).clamp(0, 1)
        if self.role == "student":
            return {"x": x, "log_odds": self.classifier(x)}
        return {"x": x, "log_odds": torch.lerp(log_odds, log_odds.roll(1, 0), share[:, None])}

    def loss_weights(self, progress: float) -> dict[str, float]:
        return dict.fromkeys(self.networks, 1.0)

    def forward(self, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
        return {name: F.huber_loss(net(inputs["x"]).float(), inputs["log_odds"]) for name, net in self.networks.items()}
