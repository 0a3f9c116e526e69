"""Small networks that imitate the classifier: surrogates that confirm flips, or a student that supplies gradients."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional as F

from cfx_dist.config.methods import DistillationSettings
from cfx_dist.data.loader import Batch
from cfx_dist.data.transforms import blur, to_float
from cfx_dist.methods.base import Method, Task, Tensors, TrainingData
from cfx_dist.methods.targets import sampling_weights
from cfx_dist.nets.backbones import Preprocess, build_network

LIMIT = 6.0
BLUR_PER_PIXEL_OF_WIDTH = 1 / 64
NOISE = 0.05


class Distillation(Method):
    """Both roles see images that are mixed in pairs, blurred and noised.

    Surrogates are given the predictions for the clean images, so they learn what survives such damage and none of
    the classifier's quirks. A student is given the predictions for the damaged images themselves.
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
        self.networks = nn.ModuleDict()
        for name, design in zip(settings.networks, designs, strict=True):
            self.networks[name] = network = build_network(design, shape, width)
            if self.shrink.size:
                self.networks[name] = nn.Sequential(self.shrink, network)

    def setup(self, data: TrainingData) -> TrainingData:
        self.log_odds = data.log_odds.clamp(-LIMIT, LIMIT)
        return replace(data, sampling_weights=sampling_weights(self.classifier.outputs, data.log_odds))

    def prepare(self, batch: Batch) -> Tensors:
        x, log_odds = to_float(batch.images), self.log_odds[batch.rows]
        x = self.augmented(self.shrink(x) if self.shrink.size else x)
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
