"""What `cfx check` does on a worker. It stores nothing."""

from dataclasses import dataclass, field

import numpy as np

from cfx_dist import console
from cfx_dist.classifiers.description import Description, confusion_tables
from cfx_dist.classifiers.forms import Given, check_weights
from cfx_dist.classifiers.loading import resolved_preprocessing
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.inference.graph import on_images
from cfx_dist.training.estimate import Estimate, estimate
from cfx_dist.training.hardware import Part, describe_device, try_parts
from cfx_dist.training.preflight import inspect
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World, own_randomness

VALIDATION_IMAGES = 1000


@dataclass(frozen=True)
class CheckResult:
    """`classifier` and `estimate` are None unless data was given."""

    device: str
    parts: list[Part]
    classifier: Description | None = field(default=None, repr=False)
    estimate: Estimate | None = None


def check_here(settings: RunSettings, with_data: bool, given: Given | None, world: World) -> CheckResult:
    """The paths in `settings` are anchored. They are not read unless `with_data`."""
    with own_randomness(world.device):
        return _check(settings, with_data, given, world)


def _check(settings: RunSettings, with_data: bool, given: Given | None, world: World) -> CheckResult:
    device = describe_device(world)
    console.say(f"Trying the fast path on {device}.")
    parts = try_parts(world, settings.precision, settings.compile is not False)
    if not with_data:
        return CheckResult(device, parts)
    with world.together():
        bench = Workbench(settings, world, given)
        description = None
        if isinstance(settings, GeneratorSettings):
            check_weights(settings.classifier, given)
            description = _describe(bench)
        console.say(f"\n{description}\n" if description else "")
        # After the description, which shows what is misread when this stops with an error.
        with console.redirected(lambda _: None):
            settings = inspect(settings, given)[0]
        bench.settings = settings = settings.resolved(bench.loader("train").split.facts, world.on_gpu)
        expected = estimate(bench)
    console.say(f"A `{settings.method}` run at {settings.effort} effort takes {settings.steps:,} steps.\n{expected}")
    return CheckResult(device, parts, description, expected)


def _describe(bench: Workbench) -> Description:
    assert bench.classifier and isinstance(bench.settings, GeneratorSettings)
    classifier, validation = bench.classifier, bench.loader("val")
    manifest, batch = validation.split.manifest, validation.first(VALIDATION_IMAGES)
    log_odds = on_images(classifier, batch.images.cpu().numpy(), bench.world.device)
    tables = confusion_tables(classifier.outputs, manifest, log_odds, np.asarray(batch.labels.cpu()))
    preprocessing = resolved_preprocessing(bench.settings.classifier, classifier, manifest.shape)
    return Description(preprocessing, classifier.outputs, tables)
