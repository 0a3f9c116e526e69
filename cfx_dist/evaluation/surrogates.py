"""Lets a surrogate see the marks that an audit found. It is too small to learn one that has no fixed place."""

import torch
from torch import Tensor, nn

from cfx_dist.classifiers.frozen import Classifier
from cfx_dist.methods.distillation import LIMIT
from cfx_dist.methods.marks import MarkEditor, stamped

BATCH = 32
RIDGE = 1e-3


class WithMarks(nn.Module):
    """For each output, a line in the surrogate's log-odds for the image without marks, and in which marks it has."""

    def __init__(self, surrogate: nn.Module, marks: MarkEditor) -> None:
        super().__init__()
        self.surrogate, self.marks, self.weights = surrogate, marks, torch.empty(0)

    def features(self, x: Tensor) -> Tensor:
        """[K, N, marks + 2]."""
        present, _, clean = self.marks.find(x)
        own = self.surrogate(clean).float().T[..., None]
        return torch.cat([own, present.expand(len(own), -1, -1), torch.ones_like(own)], 2)

    def forward(self, x: Tensor) -> Tensor:
        return (self.features(x) @ self.weights)[..., 0].T


@torch.no_grad()
def with_marks(
    surrogates: dict[str, nn.Module], marks: MarkEditor, classifier: Classifier, x: Tensor
) -> dict[str, nn.Module]:
    """Fitted to the classifier on real images `x`, and on those with their marks erased and with each one pasted."""
    batches = []
    for part in x.split(BATCH):
        clean = marks.find(part)[2]
        batches += [part, clean, *(stamped(clean, marks.stamp_for(clean, mark)) for mark in range(len(marks.stamps)))]
    log_odds = torch.cat([classifier(batch) for batch in batches]).nan_to_num().clamp(-LIMIT, LIMIT).T[..., None]
    fitted = {name: WithMarks(surrogate, marks) for name, surrogate in surrogates.items()}
    for each in fitted.values():
        features = torch.cat([each.features(batch) for batch in batches], 1)
        ridge = RIDGE * features.shape[1] * torch.eye(features.shape[2], device=x.device)
        each.weights = torch.linalg.solve(features.mT @ features + ridge, features.mT @ log_odds)
    return dict(fitted)
