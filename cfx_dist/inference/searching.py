"""The prototype search as an engine. It needs gradients, so it runs on torch, from a file of its own and not ONNX."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cfx_dist.classifiers.forms import Given
from cfx_dist.classifiers.loading import load_classifier
from cfx_dist.classifiers.runtime import Device
from cfx_dist.classifiers.stored import StoredClassifier, probe_of
from cfx_dist.config.classifier import FROM_PYTHON
from cfx_dist.config.slides import SearchSettings
from cfx_dist.data.augment import to_bytes, to_float
from cfx_dist.data.loaders import Batch
from cfx_dist.data.manifest import Manifest
from cfx_dist.data.tensors import load_tensors, save_tensors
from cfx_dist.errors import UserError
from cfx_dist.gpu import torch_device
from cfx_dist.inference.card import Card
from cfx_dist.inference.engine import Proposal, in_batches
from cfx_dist.inference.graph import TorchEngine
from cfx_dist.methods.base import Generator, Task
from cfx_dist.methods.prototypes import PrototypeSearch
from cfx_dist.methods.targets import pick
from cfx_dist.storage import Location


@dataclass
class Searched(Proposal):
    late: np.ndarray

    def out_of_time(self) -> np.ndarray:
        return self.late


class SearchEngine(TorchEngine):
    def __init__(self, generator: Generator) -> None:
        super().__init__(generator)
        assert isinstance(generator, PrototypeSearch) and generator.settings.batch_size
        self.search, self.batch_size = generator, generator.settings.batch_size

    def propose(self, images: np.ndarray, target: np.ndarray, output: np.ndarray) -> Searched:
        def one_batch(*arrays: np.ndarray) -> Searched:
            values = self._search(*(torch.tensor(array, device=self.device) for array in arrays))
            return Searched(*(value.cpu().numpy() for value in values))

        with torch.no_grad():
            return in_batches(one_batch, self.batch_size, images, target.astype(np.float32), output)

    def _search(self, image: Tensor, target: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        x, classifier, targets = to_float(image), self.search.classifier, self.search.targets
        t0 = classifier(x)
        t1, moved, flip = self.graph.aim(target, output, t0, classifier.readout.to_value(t0))
        aim = self.search.aim(x, t0, t1, moved, flip)
        found = self.search.search(x, aim)
        asked = (t1 != t0).any(1)
        redrawn = torch.where(asked.view(-1, 1, 1, 1), found.images, x)
        after, goal = classifier(redrawn), pick(t1, moved)
        if targets.softmax:
            # A flip may end in any other class, and not only in the runner-up.
            moved = torch.where(flip, torch.where(found.valid, after.argmax(1), aim.group), moved)
        edit = (redrawn - x).permute(0, 2, 3, 1)
        return to_bytes(redrawn), edit, t0, after, goal, moved, asked & found.out_of_time


def engine_for(generator: Generator) -> TorchEngine:
    return SearchEngine(generator) if generator.searches else TorchEngine(generator)


def save_search(file: Location, search: Generator, settings: SearchSettings, card: Card) -> None:
    """All that `StoredSearch` needs, apart from the classifier, which `settings` name and the header identifies."""
    nothing, classifier = np.empty((0, *card.shape), np.uint8), search.classifier
    card = card.model_copy(update={"probe": probe_of(classifier, settings.classifier, nothing, search.task.device)})
    own = settings.without_paths() | {"data": "-", "out": "-", "classifier": settings.classifier.model_dump()}
    header = {"settings": own, "card": card.model_dump(), "classifier": classifier.network.fingerprint}
    save_tensors(file, search.state_dict(), header)


class StoredSearch(SearchEngine):
    def __init__(self, file: Location, named: Given | str | None, device: Device, seconds: float | None) -> None:
        tensors, header = load_tensors(file)
        if "card" not in header:
            raise UserError(f"{file} holds weights alone. Give a generator's model.onnx, or a `prototype-search` run.")
        place = torch_device(None if device == "auto" else device == "cuda", "Use the device cpu.")
        self.card, self.on_gpu = Card.model_validate(header["card"]), place.type == "cuda"
        settings = SearchSettings.parse(header["settings"] | ({"search_seconds": seconds} if seconds else {}))
        shape = self.card.shape
        manifest = Manifest(shape=shape, fit=self.card.fit, extension="png", labels=[], finding=None, splits={})
        noise = torch.randint(256, (8, *shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        sample = Batch(noise.to(place), torch.empty(8, 0), torch.arange(8))
        given, path = (None, named) if isinstance(named, str | None) else (named, FROM_PYTHON)
        stored = StoredClassifier.find(file.parent, settings.classifier, path)
        classifier = load_classifier(stored.settings, manifest, sample, given, self.card.outputs)
        self.probe = probe_of(classifier, stored.settings, noise[:0].numpy(), place)
        stored.require_same(classifier, header["classifier"], self.card.probe, self.probe)
        if not classifier.network.differentiable:
            raise UserError(
                f"The search needs a gradient, and {stored.settings.path} has none. Name the classifier's torch form "
                "with --classifier."
            )
        search = PrototypeSearch(settings, Task(shape, classifier=classifier))
        search.load_state_dict(tensors)
        super().__init__(search.to(place, memory_format=torch.channels_last).eval())  # type: ignore[call-overload]
