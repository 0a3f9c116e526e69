"""Everything that can be checked about a run before any worker starts."""

import hashlib
from collections.abc import Callable

import numpy as np

from cfx_dist.classifiers.checks import check_classifier
from cfx_dist.classifiers.forms import Given, anchored
from cfx_dist.config.classifier import FROM_PYTHON
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.data.manifest import SPLITS
from cfx_dist.data.split import Split
from cfx_dist.data.tensors import MODEL, load_model
from cfx_dist.errors import UserError
from cfx_dist.methods.base import Survey
from cfx_dist.storage import Location
from cfx_dist.training.folders import claim
from cfx_dist.training.stages import load_autoencoder
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World

MOST_CHECKED = 20_000


def anchor(settings: RunSettings) -> RunSettings:
    """`settings` with paths that mean the same in a worker's directory."""
    values = settings.model_dump()
    for key in ("data", "out", "autoencoder"):
        if values.get(key):
            values[key] = str(Location.of(values[key]))
    if values.get("lpips_weights"):
        values["lpips_weights"] = anchored(values["lpips_weights"])
    if isinstance(settings, GeneratorSettings):
        values["classifier"] |= {k: anchored(v) for k in ("path", "weights") if (v := values["classifier"][k])}
    return settings.parse(values)


def inspect(
    settings: RunSettings, given: Given | None = None, classifier_checked: bool = False
) -> tuple[RunSettings, dict[str, str]]:
    """Check the data, the classifier and the networks on the CPU. Also returns the inputs' fingerprints."""
    settings = anchor(settings)
    for name in SPLITS:
        Split.open(settings.data, name).check()
    train = Split.open(settings.data, "train")
    fingerprints = {"data": train.manifest.fingerprint()}
    if named := getattr(settings, "autoencoder", None):
        settings = _with_shape_of(Location.of(named), settings, train)
        fingerprints["autoencoder"] = hashlib.sha256((Location.of(named) / MODEL).read()).hexdigest()
    if isinstance(settings, GeneratorSettings) and settings.classifier.path == FROM_PYTHON and given is None:
        raise UserError("classifier: this run's classifier was a Python object. Repeat the call to `cfx_dist.train`.")

    loader = "webdataset" if settings.loader == "auto" else settings.loader  # the few images here do not repay DALI
    trial = settings.resolved(train.facts).but(cache_gb=0, precision="fp32", loader=loader)
    bench = Workbench(trial, World.on_cpu(), given)
    method = bench.build(trial)
    if named:
        load_autoencoder(method.get_submodule("autoencoder"), Location.of(named))
    if isinstance(settings, GeneratorSettings) and bench.classifier:
        if not classifier_checked:
            batches = bench.loader("train").read(np.arange(min(len(train), MOST_CHECKED)), 64)
            check_classifier(bench.classifier, settings.classifier, train.manifest, batches)
        fingerprints["classifier"] = bench.classifier.network.fingerprint
    else:
        method.start(Survey(train.labels))
    return settings, fingerprints


def prepare(
    settings: RunSettings,
    given: Given | None = None,
    gpus: Callable[[], float] = lambda: 0,
    classifier_checked: bool = False,
) -> RunSettings:
    """Check a run and claim its folder. Returns its resolved settings."""
    settings, fingerprints = inspect(settings, given, classifier_checked)
    return claim(settings, Split.open(settings.data, "train").facts, fingerprints, gpus)


def _with_shape_of(autoencoder: Location, settings: RunSettings, train: Split) -> RunSettings:
    header = load_model(autoencoder)[1]
    stored = header["settings"]
    if not set(settings.SHAPE) <= set(stored):
        raise UserError(f"autoencoder={autoencoder} is a run of `{stored['method']}`. Give an autoencoder's run.")
    if tuple(header["shape"]) != train.shape:
        raise UserError(f"autoencoder={autoencoder} is for images of {header['shape']}, not {list(train.shape)}.")
    for key in settings.SHAPE:
        if getattr(settings, key) not in (None, stored[key]):
            raise UserError(
                f"{key}={getattr(settings, key)}, but autoencoder={autoencoder} has {stored[key]}. Omit it."
            )
    return settings.but(**{key: stored[key] for key in settings.SHAPE})
