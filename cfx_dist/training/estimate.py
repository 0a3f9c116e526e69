"""How long a run will take and how much memory it needs, from a short timing of each stage on throwaway weights."""

import itertools
import math
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.config.slides import SearchSettings
from cfx_dist.data.augment import to_float
from cfx_dist.data.loaders import Batch
from cfx_dist.data.manifest import SPLITS
from cfx_dist.data.tensors import MODEL
from cfx_dist.evaluation import metrics, report
from cfx_dist.evaluation.evidence import subjects
from cfx_dist.inference.searching import engine_for
from cfx_dist.methods.base import Generator, Method, Survey
from cfx_dist.storage import Location
from cfx_dist.training.checkpoints import Checkpoints
from cfx_dist.training.examiner import AGREEMENT_IMAGES, TWINS, sample_sizes
from cfx_dist.training.stages import autoencoder_settings
from cfx_dist.training.updater import Updater, tuned_convolutions
from cfx_dist.training.workbench import Workbench

STEPS_FOR_EACH_TIMED = 80
LEAST_CALLS, MOST_CALLS = 2, 25
TIMED_IMAGES = 32
TIMED_SEARCH_STEPS = 4
# What cannot be timed beforehand, as typical runs have it.
EXPORT_AND_REPORT_SECONDS = 15
SECOND_TWIN = 0.5  # of the twins' time: it is as costly as both, and every other run needs it
TRIES_FOR_A_FLIP, TRIES_FOR_A_PROBABILITY = 0.3, 3.0  # of the strength search, beyond the first pass
COUT_PASSES = 11
SCORING_BYTES = 24  # for each value of a held-out image: it, its counterfactual and their float copies


@dataclass(frozen=True)
class Estimate:
    seconds: dict[str, float]  # of each stage that is still to do
    memory: float  # the bytes of main memory that one worker needs
    gpu_memory: float | None

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())

    def __str__(self) -> str:
        stages = ", ".join(f"{stage} {duration(seconds)}" for stage, seconds in self.seconds.items())
        on_gpu = "" if self.gpu_memory is None else f", and {self.gpu_memory / 1e9:.1f} GB on its GPU"
        return (
            f"Expected time: {duration(self.total_seconds)} ({stages}).\n"
            f"Expected memory: {self.memory / 1e9:.1f} GB for each worker{on_gpu}."
        )


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def estimate(bench: Workbench) -> Estimate:
    """It stores nothing and waits for no other worker. It assumes an uncompiled step, and no early stop."""
    settings, timer, seconds = bench.settings, _Timer(bench), {}
    train, classifier = bench.loader("train").split, bench.classifier
    if bench.world.on_gpu:
        torch.cuda.reset_peak_memory_stats(bench.world.device)

    if classifier and not (bench.shared / "survey.safetensors").exists():
        each = timer.for_an_image(lambda: bench.training_log_odds(timer.sample.images))
        seconds["predictions"] = each * len(train) / bench.world.size
    if settings.first_stage() and not getattr(settings, "autoencoder", None):
        stage = autoencoder_settings(bench)
        if not (Location.of(stage.out) / MODEL).exists():
            seconds["autoencoder"] = timer.training(bench.build(stage), stage, Location.of(stage.out))
    lacks_gradient = classifier and not classifier.network.differentiable and classifier.student is None
    if classifier and lacks_gradient:
        stage = bench.distillation("student", ["student"])
        student = bench.build(stage)
        if not (bench.shared / "student.safetensors").exists():
            seconds["student"] = timer.training(student, stage)
        classifier.student = student.get_submodule("networks.student").requires_grad_(False)

    if isinstance(settings, SearchSettings):
        seconds["searching"] = _searching(timer, settings)
    else:
        method = bench.build(settings)
        seconds["training"] = timer.training(method, settings, Location.of(settings.out))
        seconds["scoring"] = _scoring(timer, method.eval())
    if isinstance(settings, GeneratorSettings):
        if not (bench.shared / "twins.safetensors").exists():
            stage = bench.distillation("twins", TWINS)
            seconds["twins"] = (1 + SECOND_TWIN) * timer.training(bench.build(stage), stage, alone=True)
        seconds["export and report"] = EXPORT_AND_REPORT_SECONDS
    if classifier and lacks_gradient:
        classifier.student = None
    return Estimate(seconds, *_memory(bench))


class _Timer:
    def __init__(self, bench: Workbench) -> None:
        self.bench, self.train = bench, bench.loader("train")
        self.sample = self.train.first(TIMED_IMAGES)

    def seconds(self, work: Callable[[], object], calls: int = LEAST_CALLS) -> float:
        """The median of a few calls after a first, which allocates memory and chooses kernels."""
        times: list[float] = []
        for _ in range(1 + min(max(calls, LEAST_CALLS), MOST_CALLS)):
            began = time.perf_counter()
            work()
            if self.bench.world.on_gpu:
                torch.cuda.synchronize(self.bench.world.device)
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    def for_an_image(self, work: Callable[[], object]) -> float:
        """`work` is on all of `sample`."""
        return self.seconds(work) / len(self.sample.rows)

    def start(self, method: Method) -> np.ndarray:
        """Ready `method` on made-up predictions, since the real ones are a stage of their own."""
        survey, count = Survey(self.train.split.labels), len(self.train.split)
        if classifier := self.bench.classifier:
            outputs, rows = classifier.outputs, torch.arange(count)
            log_odds = torch.full((count, len(outputs.names)), -3.0)
            if outputs.kind == "softmax":
                log_odds[rows, torch.tensor(outputs.explained)[rows % len(outputs.explained)]] = 3
            else:
                log_odds[::2] = 3
            survey = replace(survey, log_odds=log_odds.to(self.bench.world.device))
        with torch.no_grad():
            method.study([to_float(self.sample.images)])
        return method.start(survey)

    def training(
        self, method: Method, settings: RunSettings, folder: Location | None = None, alone: bool = False
    ) -> float:
        """The steps that `folder` has no checkpoint of. Each kind of step is timed: not all run the classifier."""
        assert settings.steps and settings.batch_size
        steps, world = settings.steps, self.bench.world
        batches = self._batches(
            method, self.start(method), math.ceil(settings.batch_size / (1 if alone else world.size))
        )
        updater = Updater(method.train(), settings.but(compile=False), world.alone())

        def kind(step: int) -> tuple[str, ...]:
            return method.computed(method.active_losses(step / steps))

        def update(step: int) -> None:
            with torch.no_grad():
                inputs = method.prepare(next(batches))
            updater.update(inputs, step)

        total, done = 0.0, Checkpoints(folder).newest_step() if folder else 0
        done = steps if folder and (folder / MODEL).exists() else done
        with tuned_convolutions():
            for _, alike in itertools.groupby(range(done, steps), kind):
                first, *others = alike
                total += (1 + len(others)) * self.seconds(partial(update, first), steps // STEPS_FOR_EACH_TIMED)
        return total

    def _batches(self, method: Method, weights: np.ndarray, size: int) -> Iterator[Batch]:
        if not self.train.cache_bytes and not method.on_latents:  # Decoding is then part of each step.
            return self.train.endless(weights, size, 0, self.bench.world.rank, 0)
        rows = torch.arange(size, device=self.sample.rows.device) % len(self.sample.rows)
        images = self.sample.images[rows]
        if method.on_latents:
            with torch.no_grad():
                images = method.latent(to_float(images))  # type: ignore[assignment]
        return itertools.repeat(Batch(images, self.sample.labels[rows], self.sample.rows[rows]))


def _scoring(timer: _Timer, method: Method) -> float:
    """Counts the passes that `Examiner` and the report make, over the images that they make them on."""
    bench = timer.bench
    held_out = len(bench.loader("test").split)
    if not isinstance(method, Generator) or not isinstance(bench.settings, GeneratorSettings):
        return held_out * timer.for_an_image(torch.no_grad()(lambda: method.measure([timer.sample])))
    engine, images, samples = engine_for(method), timer.sample.images.cpu().numpy(), sample_sizes(bench)
    classifying = timer.for_an_image(lambda: engine.judge(images))
    redrawing = timer.for_an_image(_flips(method, images))
    filtering = timer.for_an_image(lambda: metrics.smoothed(metrics.as_float(images))) if images.ndim == 4 else 0

    count = min(held_out, bench.settings.test_images)
    graded = min(count, samples.graded) + report.SLIDERS * len(report.STOPS)
    robustness, costly = min(count, samples.robustness or count), min(count, samples.costly)
    tries = TRIES_FOR_A_FLIP * count + (TRIES_FOR_A_PROBABILITY + 1) * graded + 3 * robustness + COUT_PASSES * costly
    for_an_output = (count + graded) * redrawing + tries * classifying + (count + 3 * robustness) * filtering
    validation = min(len(bench.loader("val").split), AGREEMENT_IMAGES)
    return len(subjects(engine.outputs)) * for_an_output + validation * classifying


def _flips(generator: Generator, images: np.ndarray) -> Callable[[], object]:
    engine, output = engine_for(generator), np.full(len(images), generator.classifier.outputs.explained[0])
    return lambda: engine.propose(images, np.full(len(images), np.nan, np.float32), output)


def _searching(timer: _Timer, settings: SearchSettings) -> float:
    """A few steps of the search, scaled up to all of them or to its time limit."""
    bench, batch_size = timer.bench, settings.batch_size or 1
    search = bench.build(settings.but(search_steps=TIMED_SEARCH_STEPS, search_rounds=1)).eval()
    assert isinstance(search, Generator)
    timer.start(search)
    for_a_step = timer.for_an_image(_flips(search, timer.sample.images.cpu().numpy())) / TIMED_SEARCH_STEPS
    for_an_image = min(
        for_a_step * settings.search_steps * settings.search_rounds, settings.search_seconds / batch_size
    )
    count = min(len(bench.loader("test").split), settings.test_images)
    searched = count + min(count, sample_sizes(bench).graded) + report.SLIDERS * len(report.STOPS)
    return len(subjects(search.classifier.outputs)) * searched * for_an_image


def _memory(bench: Workbench) -> tuple[float, float | None]:
    """The peaks so far, which the timing has just reached, and what the run adds later."""
    cache, test = sum(bench.loader(split).cache_bytes for split in SPLITS), bench.loader("test").split
    scored = min(len(test), getattr(bench.settings, "test_images", 0))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    memory = peak + SCORING_BYTES * scored * math.prod(test.shape)
    if bench.world.on_gpu:
        return memory, torch.cuda.max_memory_reserved(bench.world.device) + cache
    return memory + cache, None
