"""What a run works with on one worker: its data, its classifier, and what is derived from the two."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from cfx_dist import console
from cfx_dist.classifiers.checks import check_answers
from cfx_dist.classifiers.classifier import Classifier
from cfx_dist.classifiers.devices import autocast
from cfx_dist.classifiers.forms import Given
from cfx_dist.classifiers.loading import load_classifier, sample_of
from cfx_dist.classifiers.probes import Probe
from cfx_dist.classifiers.stored import probe_of
from cfx_dist.config.classifier import Outputs
from cfx_dist.config.methods import DistillationSettings
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.data.augment import to_float
from cfx_dist.data.loaders import Loader, default_cache_gb
from cfx_dist.data.split import Split
from cfx_dist.data.tensors import is_whole, load_tensors, save_tensors
from cfx_dist.methods.base import Method, Survey, Task
from cfx_dist.methods.registry import build_method
from cfx_dist.storage import Location
from cfx_dist.training.loop import Loop
from cfx_dist.training.world import World, choose_precision

PASS_BATCH = 128
REAL_PROBES = 8


class Workbench:
    """Results that do not depend on the generator are kept in `shared`, so the trials of a sweep make them once."""

    def __init__(
        self,
        settings: RunSettings,
        world: World,
        given: Given | None = None,
        shared: Location | None = None,
    ) -> None:
        self.settings, self.world, self.given = settings, world, given
        self.outputs: Outputs | None = None  # as an earlier run stored them
        self.shared = shared or Location.of(settings.out)
        self._loaders: dict[str, Loader] = {}

    def loader(self, split: str) -> Loader:
        if split not in self._loaders:
            settings, device, allowed = self.settings, self.world.device, self.settings.cache_gb
            allowed = default_cache_gb(device, settings.gpus_per_worker or 1) if allowed is None else allowed
            left = allowed - sum(loader.cache_bytes for loader in self._loaders.values()) / 1e9
            self._loaders[split] = Loader(Split.open(settings.data, split), device, settings.loader, left)
        return self._loaders[split]

    @cached_property
    def classifier(self) -> Classifier | None:
        if not isinstance(self.settings, GeneratorSettings):
            return None
        train = self.loader("train")
        sample = sample_of(train)
        classifier = load_classifier(self.settings.classifier, train.split.manifest, sample, self.given, self.outputs)
        with torch.no_grad():
            precision = choose_precision(self.settings.precision, self.world.device)
            classifier.speed_up(to_float(sample.images[:16]), precision)
        return classifier

    def probe(self) -> Probe | None:
        """Pillow decodes its real images, since DALI's differ a little from device to device."""
        assert isinstance(self.settings, GeneratorSettings) and self.classifier
        real = Loader(self.loader("train").split, torch.device("cpu"), "webdataset", 0).first(REAL_PROBES).images
        return probe_of(self.classifier, self.settings.classifier, real.numpy(), self.world.device)

    @cached_property
    def task(self) -> Task:
        manifest = self.loader("train").split.manifest
        return Task(manifest.shape, manifest.labels, manifest.finding, self.classifier)

    @cached_property
    def survey(self) -> Survey:
        """The labels of the training images and, shared out over the workers, the classifier's answer for each."""
        train = self.loader("train")
        if self.classifier is None:
            return Survey(train.split.labels)
        file, count = self.shared / "survey.safetensors", len(train.split)
        if self.has(file):
            return Survey(train.split.labels, load_tensors(file)[0]["log_odds"].to(self.world.device))
        log_odds = torch.zeros(count, len(self.classifier.outputs.names), device=self.world.device)
        rows = np.array_split(np.arange(count), self.world.size)[self.world.rank]
        for number, batch in enumerate(train.read(rows, PASS_BATCH), 1):
            log_odds[batch.rows] = self.training_log_odds(batch.images)
            console.progress("Reading the classifier's answers", min(number * PASS_BATCH, len(rows)), len(rows))
        log_odds = self.world.total(log_odds)
        check_answers(self.classifier, log_odds)
        self.store(file, {"log_odds": log_odds})
        return Survey(train.split.labels, log_odds)

    @torch.no_grad()
    def training_log_odds(self, images: torch.Tensor) -> torch.Tensor:
        """The classifier's log-odds for 8-bit images, in the precision that it has in training."""
        assert self.classifier is not None
        with autocast(self.world.device, choose_precision(self.settings.precision, self.world.device)):
            return self.classifier(to_float(images))

    def loop(self, method: Method, settings: RunSettings, folder: Location | None, title: str) -> Loop:
        loaders, previews = (self.loader("train"), self.loader("val")), getattr(self.settings, "report_images", True)
        return Loop(method, settings, self.world, *loaders, self.survey, folder, title, previews)

    def build(self, settings: RunSettings, fresh: bool = True) -> Method:
        return build_method(settings, replace(self.task, fresh=fresh), self.world.device)

    def distillation(self, role: str, networks: list[str], seed: int = 0) -> DistillationSettings:
        """A student trains twice as long as twins, and sees the images as the classifier does."""
        assert isinstance(self.settings, GeneratorSettings) and self.settings.twin_steps
        steps, side = (2, 0) if role == "student" else (1, self.settings.twin_size or 0)
        common = self.settings.model_dump(include={"data", "out", "augment", "precision"})
        own = {"role": role, "networks": networks, "seed": seed, "steps": steps * self.settings.twin_steps}
        fixed = {"batch_size": 64, "learning_rate": 2e-3, "compile": False}
        return DistillationSettings.parse(common | own | fixed | {"side": side})

    def distil(self, name: str, role: str, networks: list[str], seed: int) -> torch.nn.ModuleDict:
        """Networks that imitate the classifier, trained now unless `shared` has them under `name`."""
        settings = self.distillation(role, networks, seed)
        method, file = self.build(settings), self.shared / f"{name}.safetensors"
        if self.has(file):
            method.load_state_dict(load_tensors(file)[0])
        else:
            self.loop(method, settings, None, f"Training the {role}").run()
            self.store(file, method.state_dict())
        assert isinstance(method.networks, torch.nn.ModuleDict)
        return method.networks.eval().requires_grad_(False)

    def supply_gradient(self) -> None:
        """Give a classifier that has no gradient a student's."""
        if self.classifier and not self.classifier.network.differentiable and self.classifier.student is None:
            self.classifier.student = self.distil("student", "student", ["student"], seed=77)["student"]

    def has(self, file: Location) -> bool:
        """Whether stored tensors are there and whole. Every worker gets the same answer, and takes the same path."""
        missing = torch.tensor(float(not is_whole(file)), device=self.world.device)
        return not self.world.total(missing).item()

    def store(self, file: Location, tensors: dict[str, torch.Tensor]) -> None:
        with self.world.together():
            if self.world.leads:
                save_tensors(file, tensors, {})
