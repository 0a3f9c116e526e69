"""`cfx evaluate`: runs and baselines side by side, on the same images and with the same twins."""

import json
from collections.abc import Sequence

from cfx_dist import console
from cfx_dist.config.commands import EvaluateSettings
from cfx_dist.config.run import GeneratorSettings
from cfx_dist.data.loaders import Loader
from cfx_dist.data.split import Split
from cfx_dist.errors import UserError, suggest
from cfx_dist.evaluation.baselines import BASELINES
from cfx_dist.evaluation.evidence import Evidence
from cfx_dist.evaluation.report import write_report
from cfx_dist.evaluation.scores import Scores
from cfx_dist.storage import Location
from cfx_dist.training.examiner import Examiner
from cfx_dist.training.exporting import open_generator
from cfx_dist.training.folders import CONFIG, SCORES, stored_inputs
from cfx_dist.training.tracking import read_history
from cfx_dist.training.world import World

REAL_IMAGES = 512
COMPARISON = "comparison.json"


def compare(runs: Sequence[Location], out: Location, options: EvaluateSettings, world: World) -> dict[str, Scores]:
    """Writes the first run's scores and report, and every method's scores, to `out`."""
    names = list(BASELINES) if options.baselines == ["all"] else options.baselines
    for name in names:
        if name not in BASELINES:
            raise UserError(f"--baselines: there is no '{name}'. {suggest(name, [*BASELINES, 'all'])}")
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

    labels = [run.name for run in runs]
    if len(set(labels + names)) < len(labels + names):
        labels = [f"{number}: {label}" for number, label in enumerate(labels, 1)]
    methods = {label: (generator, own.settings) for label, (own, generator) in zip(labels, opened, strict=True)}
    if names:
        bench.supply_gradient()
    real = bench.loader("train").first(REAL_IMAGES).images if names else None
    table: dict[str, Scores] = {}
    evidence: list[Evidence] = []
    for label in [*labels, *names]:
        console.say(f"Scoring {label} on {len(examiner.images):,} images.")
        generator, own = methods[label] if label in methods else (BASELINES[label](first, real), None)  # type: ignore[arg-type]
        found = examiner.evidence(generator)
        table[label], evidence = examiner.scores(found, own), evidence or found
    (out / COMPARISON).write(json.dumps(table, indent=1))
    write_report(out / "report.html", table[labels[0]], evidence, settings, read_history(runs[0]), table)
    (out / SCORES).write(json.dumps(table[labels[0]], indent=1))
    return table
