"""`cfx evaluate`: runs and baselines side by side, on the same images and with the same twins."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from cfx_dist import console
from cfx_dist.claims import COMPARISON, RUN
from cfx_dist.config.commands import EvaluateSettings
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.config.slides import SearchSettings
from cfx_dist.data.loaders import Loader
from cfx_dist.data.split import Split
from cfx_dist.errors import UserError, suggest
from cfx_dist.evaluation.baselines import BASELINES
from cfx_dist.evaluation.report import Report
from cfx_dist.evaluation.scores import Scores
from cfx_dist.locks import locked
from cfx_dist.methods.base import Generator
from cfx_dist.methods.prototypes import PrototypeSearch
from cfx_dist.storage import Location, is_stray
from cfx_dist.training.examiner import Examiner
from cfx_dist.training.exporting import open_generator
from cfx_dist.training.folders import REPORT, SCORES, stored_inputs
from cfx_dist.training.stages import images_of, open_autoencoder
from cfx_dist.training.tracking import read_history
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World

REAL_IMAGES = 512
SEARCH = "prototypes"


def compare(runs: Sequence[Location], out: Location, options: EvaluateSettings, world: World) -> dict[str, Scores]:
    """Writes the first run's scores and report, and every method's scores, to `out`."""
    names = list(dict.fromkeys(each for name in options.baselines for each in (BASELINES if name == "all" else [name])))
    for name in names:
        if name not in (*BASELINES, SEARCH):
            raise UserError(f"--baselines: there is no '{name}'. {suggest(name, [*BASELINES, SEARCH, 'all'])}")
    if options.autoencoder and SEARCH not in names:
        raise UserError(f"--autoencoder guides the baseline `{SEARCH}`. Add --baselines {SEARCH}, or omit it.")
    with locked(out):
        if (out / RUN.file).exists() or not ((out / COMPARISON).exists() or all(map(is_stray, out.files()))):
            raise UserError(f"{out} holds files other than an earlier evaluation. Choose another --out.")
        return _compare(runs, names, out, options, world)


def _compare(
    runs: Sequence[Location], names: list[str], out: Location, options: EvaluateSettings, world: World
) -> dict[str, Scores]:
    moved = options.training_data, options.classifier, options.classifier_weights
    opened = [open_generator(run, world, *moved) for run in runs]
    bench, first = opened[0]
    for run, (_, generator) in zip(runs, opened, strict=True):
        alike = (generator.classifier.outputs, generator.task.shape) == (first.classifier.outputs, first.task.shape)
        if not alike or not stored_inputs(run).has_the_classifier_of(stored_inputs(runs[0])):
            raise UserError(f"{run} and {runs[0]} explain different classifiers or sizes. Evaluate them separately.")
    held_out = Split.open(options.data or bench.settings.data, options.split)
    for own, _ in opened:
        own.loader("train").split.manifest.require_packed_alike(held_out.manifest, held_out.folder)
    if options.report_images is False and getattr(bench.settings, "report_images", False):
        console.say(f"The run's own {REPORT} and tensorboard/ still hold pictures of the data. Pass on {out} alone.")
    changes = {"test_images": options.images, "report_images": options.report_images}
    bench.settings = settings = bench.settings.but(
        **{key: value for key, value in changes.items() if value is not None}
    )
    assert isinstance(settings, GeneratorSettings)
    examiner = Examiner(bench, Loader(held_out, world.device, settings.loader, cache_gb=0), options.download)
    if options.realism_autoencoder:
        examiner.realism_autoencoder = open_autoencoder(options.realism_autoencoder, bench, "--realism-autoencoder")

    labels = [run.name for run in runs]
    if len(set(labels + names)) < len(labels + names):
        labels = [f"{number}: {label}" for number, label in enumerate(labels, 1)]
    methods: dict[str, tuple[Generator, RunSettings | None]] = {
        label: (generator, own.settings) for label, (own, generator) in zip(labels, opened, strict=True)
    }
    if names:
        bench.supply_gradient()
        real = bench.loader("train").first(REAL_IMAGES).images
    for name in names:
        methods[name] = (_search(bench, first, options) if name == SEARCH else BASELINES[name](first, real)), None
    table: dict[str, Scores] = {}
    report = Report(settings)
    for label, (generator, own_settings) in methods.items():
        console.say(f"{label}:")
        show = partial(report.add_plane if table else report.add, method=label)
        table[label] = examiner.scores(generator, own_settings, show if own_settings or label == SEARCH else None)
    history = read_history(runs[0])
    for earlier in (REPORT, SCORES):  # which must not outlast their comparison
        (out / earlier).delete()
    (out / COMPARISON).write(json.dumps(table, indent=1))
    report.write(out / REPORT, table[labels[0]], history, table)
    (out / SCORES).write(json.dumps(table[labels[0]], indent=1))
    return table


def _search(bench: Workbench, rival: Generator, options: EvaluateSettings) -> Generator:
    """The prototype search with its published settings, for the classifier of `rival`."""
    autoencoder: Any = getattr(rival, "autoencoder", None)
    if options.autoencoder:
        autoencoder = open_autoencoder(options.autoencoder, bench, "--autoencoder")
    if autoencoder is None or len(rival.task.shape) == 1:
        raise UserError(f"`{SEARCH}` needs images and their autoencoder. Name an autoencoder's run with --autoencoder.")
    values = bench.settings.model_dump(include={"data", "out", "classifier"})
    settings = SearchSettings.parse(values | {"batch_size": 64, "search_seconds": options.search_seconds})
    search = PrototypeSearch(settings, rival.task, autoencoder)
    search.targets = rival.targets
    with torch.no_grad():
        search.study(images_of(bench.loader("train")))
    return search
