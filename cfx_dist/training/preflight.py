"""Everything that can be checked about a run before any worker starts."""

from collections.abc import Callable

from cfx_dist import claims
from cfx_dist.classifiers.checks import check_classifier
from cfx_dist.classifiers.forms import Given, anchored, check_weights
from cfx_dist.config.classifier import FROM_PYTHON
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.data.manifest import SPLITS
from cfx_dist.data.split import Split
from cfx_dist.data.tensors import MODEL, load_model
from cfx_dist.errors import UserError
from cfx_dist.methods.base import Survey
from cfx_dist.storage import Location
from cfx_dist.training.folders import Inputs, claim
from cfx_dist.training.stages import load_autoencoder
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World, own_randomness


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
) -> tuple[RunSettings, Inputs]:
    """Check the data, the classifier and the networks on the CPU. Also returns what identifies their contents."""
    world = World.on_cpu()
    with own_randomness(world.device):
        return _inspect(anchor(settings), given, classifier_checked, world)


def _inspect(
    settings: RunSettings, given: Given | None, classifier_checked: bool, world: World
) -> tuple[RunSettings, Inputs]:
    for name in SPLITS:
        Split.open(settings.data, name).check()
    train = Split.open(settings.data, "train")
    fingerprints = {"data": train.manifest.fingerprint()}
    if named := getattr(settings, "autoencoder", None):
        settings = _with_shape_of(Location.of(named), settings, train)
        fingerprints["autoencoder"] = (Location.of(named) / MODEL).sha256()
    if isinstance(settings, GeneratorSettings) and settings.classifier.path == FROM_PYTHON and given is None:
        raise UserError("classifier: this run's classifier was a Python object. Repeat the call to `cfx_dist.train`.")

    loader = "webdataset" if settings.loader == "auto" else settings.loader  # the few images here do not repay DALI
    trial = settings.resolved(train.facts).but(cache_gb=0, precision="fp32", loader=loader)
    bench = Workbench(trial, world, given)
    if isinstance(settings, GeneratorSettings) and not classifier_checked:
        check_weights(settings.classifier, given)
    method = bench.build(trial)
    if named:
        load_autoencoder(method.get_submodule("autoencoder"), Location.of(named))
    if isinstance(settings, GeneratorSettings) and bench.classifier:
        if not classifier_checked:
            check_classifier(bench.classifier, settings.classifier, bench.loader("train"))
        return settings, Inputs(fingerprints | {"classifier": bench.classifier.network.fingerprint}, bench.probe())
    method.start(Survey(train.labels))
    return settings, Inputs(fingerprints)


def prepare(
    settings: RunSettings,
    given: Given | None = None,
    gpus: Callable[[], float] = lambda: 0,
    classifier_checked: bool = False,
) -> RunSettings:
    """Check a run and claim its folder. Returns its resolved settings. One that has begun has passed its checks."""
    begun = claims.RUN.earlier(Location.of(settings.out)) is not None
    settings, inputs = inspect(settings, given, classifier_checked or begun)
    return claim(settings, Split.open(settings.data, "train").facts, inputs, gpus)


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
