"""The scores that need pretrained networks, which may not be at hand."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from cfx_dist.classifiers.pretrained import LPIPS_MODEL, Lpips, load_features
from cfx_dist.data.augment import to_float
from cfx_dist.errors import UserError
from cfx_dist.inference.engine import in_batches


class UnavailableError(Exception):
    """A score cannot be computed. The message says why."""


class Perception:
    def __init__(self, device: torch.device, download: bool = False) -> None:
        self.device, self.download = device, download
        self.loaded: dict[str, nn.Module | str] = {}

    def distance(self, first: np.ndarray, second: np.ndarray) -> float:
        return float(self._run("lpips", lambda: Lpips(LPIPS_MODEL, self.download), first, second).mean())

    def features(self, images: np.ndarray) -> np.ndarray:
        """Scaled so that their entries have an RMS of 1."""
        features = self._run("features", lambda: load_features(self.download), images)
        return features / np.sqrt(np.square(features).mean(1, keepdims=True) + 1e-12)

    def _run(self, name: str, load: Callable[[], nn.Module], *images: np.ndarray) -> np.ndarray:
        if name not in self.loaded:
            try:
                self.loaded[name] = load().to(self.device)
            except UserError as error:
                self.loaded[name] = str(error)
        network = self.loaded[name]
        if isinstance(network, str):
            raise UnavailableError(network)

        def one_batch(*batches: np.ndarray) -> np.ndarray:
            return network(*(to_float(torch.tensor(batch, device=self.device)) for batch in batches)).cpu().numpy()

        with torch.no_grad():
            return in_batches(one_batch, 32, *images)
