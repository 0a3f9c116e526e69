"""Scores generators on one set of held-out images, with one pair of twins."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import nn

from cfx_dist import console
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.data.augment import to_float
from cfx_dist.data.loaders import Loader
from cfx_dist.errors import UserError
from cfx_dist.evaluation.evidence import FULL_SAMPLES, REDUCED_SAMPLES, Evidence, SampleSizes, subjects
from cfx_dist.evaluation.perception import Perception
from cfx_dist.evaluation.published import slides_scores, thesis_scores
from cfx_dist.evaluation.scores import Scores, flip_scores, full_scores, summarise
from cfx_dist.evaluation.verdict import Circumstances
from cfx_dist.inference.engine import side
from cfx_dist.inference.graph import on_images
from cfx_dist.inference.searching import engine_for
from cfx_dist.methods.base import Generator
from cfx_dist.methods.targets import sampling_weights
from cfx_dist.training.stages import images_of
from cfx_dist.training.workbench import PASS_BATCH, Workbench

CANDIDATES_PER_IMAGE = 10
MLP_MUST_AGREE = 0.85
MOST_READ = 10_000
AGREEMENT_IMAGES = 1000
TWINS = ["plain-cnn", "mlp"]


def sample_sizes(bench: Workbench) -> SampleSizes:
    return REDUCED_SAMPLES if bench.settings.reduced(bench.loader("train").split.facts) else FULL_SAMPLES


class Examiner:
    def __init__(self, bench: Workbench, held_out: Loader, download: bool = False, twin_seed: int = 1000) -> None:
        assert isinstance(bench.settings, GeneratorSettings) and bench.classifier
        self.bench, self.settings, self.classifier, self.held_out = bench, bench.settings, bench.classifier, held_out
        self.twin_seed = self.settings.seed + twin_seed
        self.perception = Perception(bench.world.device, download)
        self.realism_autoencoder: nn.Module | None = None

    @cached_property
    def images(self) -> np.ndarray:
        return self._chosen(self.held_out, self.settings.test_images)

    def _chosen(self, loader: Loader, most: int) -> np.ndarray:
        """The images whose answer is an explained one. When there are too many, the rarer answers keep theirs."""
        rows = np.arange(min(len(loader.split), CANDIDATES_PER_IMAGE * most))
        if len(rows) > most or (len(rows) and self.classifier.outputs.kind == "softmax"):
            with torch.no_grad():
                answers = [self.classifier(to_float(batch.images)) for batch in loader.read(rows, PASS_BATCH)]
            weights = sampling_weights(self.classifier.outputs, torch.cat(answers))
            rows, weights = rows[weights > 0], weights[weights > 0]
            rows = np.sort(rows[np.argsort(np.random.default_rng(0).exponential(1 / weights))[:most]])
        if not len(rows):
            raise UserError(f"The {loader.split.name} split of {loader.split.folder} has no image to score on.")
        return torch.cat([batch.images for batch in loader.read(rows, PASS_BATCH)]).cpu().numpy()

    @cached_property
    def twins(self) -> dict[str, nn.Module]:
        """A CNN and an MLP. Where the MLP cannot see what the classifier sees, a second CNN takes its place."""
        seed = self.twin_seed
        twins: dict[str, nn.Module] = dict(self.bench.distil("twins", "twins", TWINS, seed).items())
        if (agreement := self._agreement(twins["mlp"])) < MLP_MUST_AGREE and self.images.ndim == 4:
            second = self.bench.distil("second-twin", "twins", ["pooling-cnn"], seed + 1)["pooling-cnn"]
            if self._agreement(second) > agreement:
                return {"plain-cnn": twins["plain-cnn"], "pooling-cnn": second}
        return twins

    @cached_property
    def _validation(self) -> tuple[np.ndarray, np.ndarray]:
        """Real validation images, and the classifier's log-odds for them."""
        images = self._chosen(self.bench.loader("val"), AGREEMENT_IMAGES)
        return images, on_images(self.classifier, images, self.bench.world.device)

    def _agreement(self, twin: nn.Module) -> float:
        """On real validation images, on the side where it is lowest."""
        images, log_odds = self._validation
        both = log_odds, on_images(twin, images, self.bench.world.device)
        rates, outputs = [], self.classifier.outputs
        for subject in subjects(outputs):
            truth, guess = (side(outputs, each, np.full(len(images), subject)) for each in both)
            rates += [(guess[truth == answer] == answer).mean() for answer in np.unique(truth)]
        return float(min(rates))

    def evidence(self, generator: Generator, subject: int) -> Evidence:
        """It holds every edit, so those of several outputs are made one after another."""
        return Evidence(engine_for(generator), self.twins, self.images, subject, sample_sizes(self.bench))

    def quick_scores(self, generator: Generator) -> Scores:
        """Flips alone, of the output that did worst."""
        each = (flip_scores(self.evidence(generator, subject)) for subject in subjects(self.classifier.outputs))
        return min(each, key=lambda scores: scores["confirmed_flip_rate"])

    def scores(
        self,
        generator: Generator,
        settings: RunSettings | None,
        show: Callable[[Scores, Evidence], object] | None = None,
    ) -> Scores:
        """`settings` are those of the run that the advice is for. `show` gets each output's scores and evidence."""
        circumstances = Circumstances(
            len(self.bench.loader("train").split), settings.model_dump() if settings else None
        )
        splits = (images_of(loader, MOST_READ) for loader in (self.bench.loader("train"), self.held_out))
        published: Scores = {"thesis": thesis} if (thesis := thesis_scores(generator, *splits)) else {}
        twins = list(self.twins)
        console.say(f"Scoring on {len(self.images):,} held-out images.")

        def of_output(subject: int) -> Scores:
            evidence = self.evidence(generator, subject)
            own = full_scores(evidence, self.perception, circumstances)
            if "slides" not in published:
                published["slides"] = slides_scores(evidence, self.realism_autoencoder)
            if show:
                show(own | published, evidence)
            return own

        summary = summarise([of_output(subject) for subject in subjects(self.classifier.outputs)])
        return summary | published | {"split": self.held_out.split.name, "twins": twins}
