"""The contract that every packaged recipe keeps: it trains, saves, loads, and explains as its exported file does."""

import json
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch
from support import TINY, images_of, run

from cfx_dist import Explainer
from cfx_dist.config.manual import describe_recipe
from cfx_dist.config.pack import PackSettings
from cfx_dist.config.recipes import load_settings, method_settings, packaged, read_recipe, read_yaml
from cfx_dist.config.run import GeneratorSettings
from cfx_dist.data.pack import pack
from cfx_dist.data.tensors import load_model
from cfx_dist.inference.searching import engine_for
from cfx_dist.storage import Location
from cfx_dist.training.exporting import export_again, open_generator
from cfx_dist.training.folders import stored_settings
from cfx_dist.training.run import measure
from cfx_dist.training.tracking import read_history
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World

SMALL = TINY | {"test_images": 16, "latent_size": 16, "search_steps": 4, "report_images": False, "twin_steps": 1}
LONGER = {"thesis/latent-classifier": 100}  # it is explained in turn, so it has to give both answers


@pytest.fixture(scope="module")
def finished(shards, classifier_run, tmp_path_factory):
    """A recipe's name to the folder of its run."""

    @cache
    def folder(recipe):
        kind, out, data = method_settings(read_recipe(recipe)), tmp_path_factory.mktemp("recipe"), shards
        values = {key: value for key, value in SMALL.items() if key in kind.model_fields}
        if issubclass(kind, GeneratorSettings):
            values["classifier"] = folder("thesis/latent-classifier") if "latent-" in recipe else classifier_run
        if recipe == "vector-cae":
            data, values["classifier"] = tmp_path_factory.mktemp("vectors"), tmp_path_factory.mktemp("regressor")
            pack("constructed", data, PackSettings(count=100), mapper=map)
            run("classifier", data=data, out=values["classifier"], steps=30)
        if "perceptual" in recipe:
            values["lpips_weights"] = untrained_alexnet(tmp_path_factory.mktemp("alexnet"))
        run(recipe, data=data, out=out, **values | {"steps": LONGER.get(recipe, 4)})
        return out

    return folder


def untrained_alexnet(folder):
    """A file in the form of the real one. It exercises the loss, and measures nothing."""
    from torch import nn

    sizes = {0: (3, 64, 11), 3: (64, 192, 5), 6: (192, 384, 3), 8: (384, 256, 3), 10: (256, 256, 3)}
    layers = nn.ModuleDict({str(number): nn.Conv2d(*size) for number, size in sizes.items()})
    safetensors.torch.save_file(layers.state_dict(prefix="features."), folder / "alexnet.safetensors")
    return folder / "alexnet.safetensors"


@pytest.mark.parametrize("recipe", packaged())
def test_a_recipe_trains_saves_loads_and_matches_its_export(recipe, finished):
    folder = finished(recipe)
    place, scores = Location.of(folder), json.loads((folder / "scores.json").read_text())
    settings, stored = stored_settings(place), load_model(place)[0]
    bench = Workbench(settings, World.on_cpu())
    method = bench.build(settings, fresh=False)
    first_weights = {name: weight.clone() for name, weight in method.named_parameters() if weight.requires_grad}
    method.load_state_dict(stored)

    if first_weights:
        assert any(not torch.equal(weight, stored[name]) for name, weight in first_weights.items())
        wanted = {name for name, weight in method.weights(1.0).items() if weight}
        assert wanted <= set(read_history(place)[-1])
    if not isinstance(settings, GeneratorSettings):
        again = measure(bench, method.eval(), "test")
        assert again and again == pytest.approx({name: scores[name] for name in again}, rel=1e-4)
        return

    assert {"flip_rate", "confirmed_flip_rate", "consistency_r2", "mean_edit", "verdict"} <= set(scores)
    assert "Verdict" in (folder / "report.html").read_text()
    generator = open_generator(place, World.on_cpu())[1]
    assert (folder / "model.onnx").exists() != generator.searches
    images, target = images_of(settings.data)[-7:], np.array([np.nan, 0, 0.3, 0.5, np.nan, 0.9, 1], np.float32)
    engines = engine_for(generator), Explainer(folder, device="cpu").engine
    ours, exported = (engine.propose(images, target, np.zeros(7, int)) for engine in engines)
    assert np.abs(ours.edits).max() > 0
    np.testing.assert_allclose(exported.edits, ours.edits, atol=1e-4)
    np.testing.assert_allclose(exported.before, ours.before, atol=1e-3)
    assert np.abs(exported.counterfactuals.astype(float) - ours.counterfactuals).max() <= 1


def test_batch_normalisation_exports_in_half_precision(finished, tmp_path):
    folder, half = finished("thesis/joint"), tmp_path / "half.onnx"
    export_again(Location.of(folder), Location.of(half), "fp16", {}, World.on_cpu())
    assert half.stat().st_size < 0.7 * (folder / "model.onnx").stat().st_size


@pytest.mark.parametrize("recipe", packaged())
def test_what_cfx_recipes_prints_is_the_same_recipe(recipe, tmp_path):
    file = tmp_path / "printed.yaml"
    file.write_text(describe_recipe(recipe))
    inputs = {"data": "shards", "out": "run"}
    if "classifier.kind" in read_yaml(Location.of(file)):
        inputs["classifier"] = "model.onnx"
    assert load_settings(file, inputs) == load_settings(recipe, inputs)
