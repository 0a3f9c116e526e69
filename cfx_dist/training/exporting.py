"""Opens a finished generator again, and exports one."""

from typing import Any

import torch

from cfx_dist import console
from cfx_dist.classifiers.loading import stated_preprocessing
from cfx_dist.classifiers.stored import CLASSIFIER_COPY, StoredClassifier, needs_copy
from cfx_dist.config.classifier import Outputs
from cfx_dist.config.run import GeneratorSettings
from cfx_dist.config.slides import SearchSettings
from cfx_dist.data.augment import to_float
from cfx_dist.data.manifest import MANIFEST, Manifest
from cfx_dist.data.tensors import load_model
from cfx_dist.errors import UserError
from cfx_dist.evaluation.scores import Scores
from cfx_dist.inference.card import Card
from cfx_dist.inference.explainer import ONNX, SEARCH
from cfx_dist.inference.export import Precision, export_generator, export_network
from cfx_dist.inference.searching import save_search
from cfx_dist.methods.base import Generator
from cfx_dist.storage import Location
from cfx_dist.training.folders import stored_inputs, stored_scores, stored_settings
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World


def open_generator(
    run: Location, world: World, data: str | None = None, classifier: str | None = None, weights: str | None = None
) -> tuple[Workbench, Generator]:
    """`data`, `classifier` and its `weights` say where the run's inputs are now, if they have moved."""
    settings, inputs = stored_settings(run), stored_inputs(run)
    if not isinstance(settings, GeneratorSettings):
        raise UserError(f"{run} is a run of `{settings.method}`, which explains no classifier. Give a generator's run.")
    tensors, header = load_model(run)
    packed = Location.of(data or settings.data)
    if not data and not (packed / MANIFEST).exists():
        raise UserError(f"The data of {run} is no longer at {packed}. Say where it is now, with --training-data.")
    if Manifest.read(packed).fingerprint() != inputs.fingerprints["data"]:
        raise UserError(
            f"{packed} is not the data that {run} was trained on. Name that with --training-data. "
            "`cfx evaluate --data` scores on other data."
        )
    source = StoredClassifier.find(run, settings.classifier, classifier, weights)
    bench = Workbench(settings.but(data=str(packed), classifier=source.settings, cache_gb=0), world)
    bench.outputs = Outputs.model_validate(header["outputs"])
    assert bench.classifier
    source.require_same(bench.classifier, inputs.fingerprints["classifier"], inputs.probe, bench.probe())
    generator = bench.build(bench.settings, fresh=False)
    assert isinstance(generator, Generator)
    generator.load_state_dict(tensors)
    return bench, generator.eval()


def _classifier_as_onnx(bench: Workbench, generator: Generator) -> Any:
    with torch.no_grad():
        prepared = generator.classifier.preprocess(to_float(bench.loader("test").first(2).images[[0, -1]]))
    return export_network(generator.classifier.network, prepared.contiguous())


def publish(bench: Workbench, generator: Generator, scores: Scores) -> None:
    """Write the file that `cfx explain` takes into the run's folder, and a copy of a classifier that is code."""
    out, settings = Location.of(bench.settings.out), bench.settings
    assert isinstance(settings, GeneratorSettings)
    copied = needs_copy(settings.classifier)
    if not generator.searches:
        console.say("Exporting to ONNX.")
    network = _classifier_as_onnx(bench, generator) if copied or not generator.searches else None
    if isinstance(settings, SearchSettings):
        save_search(out / SEARCH, generator, settings, _card(bench, generator, scores))
    else:
        (out / ONNX).write(_export(bench, generator, network, scores, "fp32"))
    if copied and network is not None:
        (out / CLASSIFIER_COPY).write(network.SerializeToString())


def _export(bench: Workbench, generator: Generator, network: Any, scores: Scores, precision: Precision) -> bytes:
    images = bench.loader("test").first(5).images.cpu().numpy()
    return export_generator(generator, network, _card(bench, generator, scores), images, precision)


def _card(bench: Workbench, generator: Generator, scores: Scores) -> Card:
    assert isinstance(bench.settings, GeneratorSettings)
    manifest, source = bench.loader("test").split.manifest, bench.settings.classifier
    return Card(
        method=bench.settings.method,
        shape=manifest.shape,
        fit=manifest.fit,
        pixel_ranges=manifest.pixel_ranges,
        outputs=generator.classifier.outputs,
        typical_log_odds=generator.targets.typical.tolist(),
        preprocessing=stated_preprocessing(source, generator.classifier.network),
        classifier_inside=not generator.searches,
        classifier_returns=source.returns,
        scores=scores,
        clipping_limit=generator.clipping_limit,
    )


def export_again(run: Location, out: Location, precision: Precision, moved: dict[str, Any], world: World) -> None:
    """`moved` is for `open_generator`."""
    if out.exists():
        raise UserError(f"{out} exists already. Choose another name, or delete it first.")
    bench, generator = open_generator(run, world, **moved)
    if generator.searches:
        raise UserError(f"{run} is a search, which has no ONNX form. Give the run to `cfx explain`.")
    scores = stored_scores(run) or {}
    out.write(_export(bench, generator, _classifier_as_onnx(bench, generator), scores, precision))
