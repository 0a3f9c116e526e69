"""A run from its first step to its report, on one worker or on each of several. Needs no Ray."""

import numpy as np
import torch

from cfx_dist import console
from cfx_dist.classifiers.forms import Given
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.data.tensors import MODEL, is_whole, load_model, save_tensors
from cfx_dist.evaluation.report import Report
from cfx_dist.evaluation.scores import FORMAT_VERSION, Scores
from cfx_dist.locks import locked
from cfx_dist.methods.base import Generator, Method
from cfx_dist.storage import Location
from cfx_dist.training.estimate import estimate
from cfx_dist.training.examiner import Examiner
from cfx_dist.training.exporting import publish
from cfx_dist.training.folders import REPORT, finished_scores, mark_finished, store_scores
from cfx_dist.training.preflight import prepare
from cfx_dist.training.stages import as_latents, autoencoder_settings, images_of, load_autoencoder
from cfx_dist.training.tracking import read_history, write_history
from cfx_dist.training.workbench import PASS_BATCH, Workbench
from cfx_dist.training.world import World, own_randomness


def train(bench: Workbench, until: float = 1.0) -> Method:
    """The run's method, trained up to the share `until` of its steps."""
    settings, out = bench.settings, Location.of(bench.settings.out)
    if bench.has(out / MODEL):  # Its checkpoints may have been deleted since.
        method = bench.build(settings, fresh=False)
        method.load_state_dict(load_model(out)[0])
        return method.eval()
    bench.supply_gradient()
    frozen = pretrained_autoencoder(bench) if settings.first_stage() else None
    method = bench.build(settings)
    if frozen is not None:
        load_autoencoder(method.get_submodule("autoencoder"), frozen)
    with torch.no_grad():
        method.study(images_of(bench.loader("train")))
    if isinstance(method, Generator) and method.searches:
        method.start(bench.survey)
        return method.eval()
    loop = bench.loop(method, settings, out, f"Training {settings.method}")
    if method.on_latents:
        loop.train, loop.validation = as_latents(loop.train, method), as_latents(loop.validation, method)
    loop.run(until)
    return method


def pretrained_autoencoder(bench: Workbench) -> Location:
    """The run that `autoencoder` names, or else one that is trained now and kept among the shared results."""
    if named := getattr(bench.settings, "autoencoder", None):
        return Location.of(named)
    settings = autoencoder_settings(bench)
    folder = Location.of(settings.out)
    if not bench.has(folder / MODEL):
        method = bench.build(settings)
        # Other trials may need the same one at this moment, so only the finished model is shared.
        bench.loop(method, settings, Location.of(bench.settings.out) / folder.name, "Training the autoencoder").run()
        with bench.world.together():
            if bench.world.leads:
                save_model(method, settings)
    return folder


def save_model(method: Method, settings: RunSettings) -> None:
    """One that is there and whole stays, since other runs know it by its hash."""
    if not is_whole(file := Location.of(settings.out) / MODEL):
        header = {"settings": settings.without_paths(), "shape": list(method.task.shape), **method.header()}
        save_tensors(file, method.state_dict(), header)


def measure(bench: Workbench, method: Method, split: str) -> Scores:
    """A method's own scores."""
    loader = bench.loader(split)
    with torch.no_grad():
        return method.measure(loader.read(np.arange(len(loader.split)), PASS_BATCH))


def finish(bench: Workbench, method: Method) -> Scores:
    """Store, score, export and report a trained method, on this worker alone."""
    settings, out = bench.settings, Location.of(bench.settings.out)
    bench.world = bench.world.alone()
    save_model(method, settings)
    write_history(out, history := read_history(out))
    scores = {"format_version": FORMAT_VERSION, **measure(bench, method, "test")}
    if isinstance(method, Generator) and isinstance(settings, GeneratorSettings):
        examiner, report = Examiner(bench, bench.loader("test")), Report(settings)
        scores |= examiner.scores(method, settings, report.add)
        report.write(out / REPORT, scores, history)
    store_scores(out, scores)
    if isinstance(method, Generator):
        publish(bench, method, scores)  # last, since it can fail for a classifier that the report still explains
    mark_finished(out, settings)
    return scores


def execute(settings: RunSettings, given: Given | None, world: World) -> Scores | None:
    """A prepared run. The leading worker returns its scores."""
    bench = _begin(settings, given, world)
    method = train(bench)
    return finish(bench, method) if world.leads else None


def execute_training(settings: RunSettings, given: Given | None, world: World) -> None:
    """The part of `execute` that several workers share."""
    train(_begin(settings, given, world))


def execute_scoring(settings: RunSettings, given: Given | None, world: World) -> Scores:
    """The rest of it, on one worker, from the last checkpoint."""
    bench = Workbench(settings, world, given)
    return finish(bench, train(bench))


def _begin(settings: RunSettings, given: Given | None, world: World) -> Workbench:
    bench = Workbench(settings, world, given)
    with world.together():
        expected = estimate(bench)  # on every worker at once, since they will share their machines in training too
    console.say(str(expected))
    return bench


def run_here(settings: RunSettings, given: Given | None = None, world: World | None = None) -> Scores:
    """Check, train and finish a run in this process, as one worker."""
    here = world or World.single(settings.gpus_per_worker)
    with locked(out := Location.of(settings.out)), own_randomness(here.device):
        settings = prepare(settings, given, lambda: here.on_gpu)
        scores = finished_scores(out, settings) or execute(settings, given, here)
    assert scores is not None
    return scores
