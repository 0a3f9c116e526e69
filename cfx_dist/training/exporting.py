"""Opens a finished generator again, and exports one."""

from cfx_dist import console
from cfx_dist.classifiers.forms import anchored
from cfx_dist.classifiers.loading import stated_preprocessing
from cfx_dist.config.classifier import FROM_PYTHON, Outputs
from cfx_dist.config.run import GeneratorSettings
from cfx_dist.config.slides import SearchSettings
from cfx_dist.data.tensors import load_model
from cfx_dist.errors import UserError
from cfx_dist.evaluation.scores import Scores
from cfx_dist.inference.card import Card
from cfx_dist.inference.explainer import SEARCH
from cfx_dist.inference.export import Precision, export_generator
from cfx_dist.inference.searching import save_search
from cfx_dist.methods.base import Generator
from cfx_dist.storage import Location
from cfx_dist.training.folders import stored_inputs, stored_scores, stored_settings
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World

CLASSIFIER_COPY = "classifier.onnx"


def open_generator(
    run: Location, world: World, data: str | None = None, classifier: str | None = None
) -> tuple[Workbench, Generator]:
    """`data` and `classifier` say where the run's inputs are now, if they have moved."""
    settings = stored_settings(run)
    if not isinstance(settings, GeneratorSettings):
        raise UserError(f"{run} is a run of `{settings.method}`, which explains no classifier. Give a generator's run.")
    tensors, header = load_model(run)
    path = anchored(classifier) if classifier else settings.classifier.path
    copied = path == FROM_PYTHON
    if copied and not (run / CLASSIFIER_COPY).exists():
        raise UserError(f"The classifier of {run} was a Python function. Name it with --classifier module:function.")
    source = settings.classifier.but(path=str(run / CLASSIFIER_COPY) if copied else path)
    bench = Workbench(settings.but(data=data or settings.data, classifier=source, cache_gb=0), world)
    bench.outputs = Outputs.model_validate(header["outputs"])
    if list(bench.loader("train").split.shape) != header["shape"]:
        raise UserError(f"{bench.settings.data} is not packed as {header['shape']}, the shape that {run} takes.")
    generator = bench.build(bench.settings, fresh=False)
    assert isinstance(generator, Generator)
    if not copied and generator.classifier.network.fingerprint != stored_inputs(run)["classifier"]:
        raise UserError(f"{path} is not the classifier that {run} was trained against. Name that with --classifier.")
    generator.load_state_dict(tensors)
    return bench, generator.eval()


def publish(bench: Workbench, generator: Generator, scores: Scores) -> None:
    """Write the file that `cfx explain` takes into the run's folder."""
    out, settings = Location.of(bench.settings.out), bench.settings
    if not isinstance(settings, SearchSettings):
        console.say("Exporting to ONNX.")
        (out / "model.onnx").write(export_run(bench, generator, scores))
        return
    fingerprint: str | None = generator.classifier.network.fingerprint
    if settings.classifier.path == FROM_PYTHON:
        settings, fingerprint = settings.but(classifier=settings.classifier.but(path=str(out / CLASSIFIER_COPY))), None
    save_search(out / SEARCH, generator, settings, _card(bench, generator, scores), fingerprint)


def export_run(bench: Workbench, generator: Generator, scores: Scores, precision: Precision = "fp32") -> bytes:
    if generator.searches:
        raise UserError(f"{bench.settings.out} is a search, which has no ONNX form. Give the run to `cfx explain`.")
    images = bench.loader("test").first(5).images.cpu().numpy()
    return export_generator(generator, _card(bench, generator, scores), images, precision)


def _card(bench: Workbench, generator: Generator, scores: Scores) -> Card:
    assert isinstance(bench.settings, GeneratorSettings)
    held_out, source = bench.loader("test"), bench.settings.classifier
    return Card(
        method=bench.settings.method,
        shape=held_out.split.manifest.shape,
        fit=held_out.split.manifest.fit,
        outputs=generator.classifier.outputs,
        typical_log_odds=generator.targets.typical.tolist(),
        preprocessing=stated_preprocessing(source, generator.classifier.network),
        classifier_inside=not generator.searches,
        classifier_returns=source.returns,
        scores=scores,
        clipping_limit=generator.clipping_limit,
    )


def export_again(
    run: Location, out: Location, precision: Precision, data: str | None, classifier: str | None, world: World
) -> None:
    if out.exists():
        raise UserError(f"{out} exists already. Choose another name, or delete it first.")
    bench, generator = open_generator(run, world, data, classifier)
    out.write(export_run(bench, generator, stored_scores(run) or {}, precision))
