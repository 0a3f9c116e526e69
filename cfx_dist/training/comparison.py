"""`cfx evaluate`: runs and baselines side by side, on the same images and with the same twins."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from cfx_dist import console
from cfx_dist.config.commands import EvaluateSettings
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.config.slides import SearchSettings
from cfx_dist.data.loaders import Loader
from cfx_dist.data.split import Split
from cfx_dist.errors import UserError, suggest
from cfx_dist.evaluation.baselines import BASELINES
from cfx_dist.evaluation.evidence import Evidence
from cfx_dist.evaluation.paper_figures import latent_plane
from cfx_dist.evaluation.report import write_report
from cfx_dist.evaluation.scores import Scores
from cfx_dist.methods.base import Generator
from cfx_dist.methods.prototypes import PrototypeSearch
from cfx_dist.storage import Location
from cfx_dist.training.examiner import Examiner
from cfx_dist.training.exporting import open_generator
from cfx_dist.training.folders import CONFIG, SCORES, stored_inputs
from cfx_dist.training.stages import images_of, open_autoencoder
from cfx_dist.training.tracking import read_history
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World

REAL_IMAGES = 512
COMPARISON = "comparison.json"
SEARCH = "prototypes"


def compare(runs: Sequence[Location], out: Location, options: EvaluateSettings, world: World) -> dict[str, Scores]:
    """Writes the first run's scores and report, and every method's scores, to `out`."""
    names = list(dict.fromkeys(each for name in options.baselines for each in (BASELINES if name == "all" else [name])))
    for name in names:
        if name not in (*BASELINES, SEARCH):
            raise UserError(f"--baselines: there is no '{name}'. {suggest(name, [*BASELINES, SEARCH, 'all'])}")
    if options.autoencoder and SEARCH not in names:
        raise UserError(f"--autoencoder guides the baseline `{SEARCH}`. Add --baselines {SEARCH}, or omit it.")
    if (out / CONFIG).exists() or (out.files() and not (out / COMPARISON).exists()):
        raise UserError(f"{out} holds files other than an earlier evaluation. Choose another --out.")
    opened = [open_generator(run, world, options.training_data, options.classifier) for run in runs]
    bench, first = opened[0]
    for run, (_, generator) in zip(runs, opened, strict=True):
        same = stored_inputs(run)["classifier"] == stored_inputs(runs[0])["classifier"]
        if not same or (generator.classifier.outputs, generator.task.shape) != (
            first.classifier.outputs,
            first.task.shape,
        ):
            raise UserError(f"{run} and {runs[0]} explain different classifiers or sizes. Evaluate them separately.")
    held_out = Split.open(options.data or bench.settings.data, options.split)
    if list(held_out.shape) != list(first.task.shape):
        raise UserError(f"--data is packed as {list(held_out.shape)}, and the run takes {list(first.task.shape)}.")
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
    evidence: list[Evidence] = []
    planes = {}
    for label, (generator, own) in methods.items():
        console.say(f"Scoring {label} on {len(examiner.images):,} images.")
        found = examiner.evidence(generator)
        table[label], evidence = examiner.scores(found, own), evidence or found
        if own or label == SEARCH:
            planes[label] = latent_plane(found[0])
    (out / COMPARISON).write(json.dumps(table, indent=1))
    write_report(out / "report.html", table[labels[0]], evidence, settings, read_history(runs[0]), table, planes)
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
