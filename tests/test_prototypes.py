"""The prototype search: its arithmetic against a reference, and its two commands."""

import csv
import json
import time

import numpy as np
import pytest
import torch
from support import run, workbench

from cfx_dist import Explainer
from cfx_dist.config.commands import EvaluateSettings, ExplainSettings
from cfx_dist.config.pack import PackSettings
from cfx_dist.data.augment import to_bytes
from cfx_dist.data.pack import pack
from cfx_dist.errors import UserError
from cfx_dist.inference.job import Job
from cfx_dist.methods.prototypes import PrototypeSearch
from cfx_dist.storage import Location
from cfx_dist.training.comparison import compare
from cfx_dist.training.exporting import export_again, open_generator, publish
from cfx_dist.training.run import train
from cfx_dist.training.stages import images_of
from cfx_dist.training.world import World


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """Digits of 8 px, a supervised autoencoder, and a finished search that it both answers and guides."""
    folder = tmp_path_factory.mktemp("digits")
    pack("digits", folder / "data", PackSettings(size="8"), mapper=map)
    data, both = folder / "data", folder / "supervised"
    run("supervised-autoencoder", data=data, out=both, steps=300, learning_rate=5e-3)
    values = {"search_steps": 30, "test_images": 40, "twin_steps": 2}
    run("prototype-search", data=data, classifier=both, autoencoder=both, out=folder / "search", **values)
    return folder


@pytest.fixture(scope="module")
def opened(digits):
    bench, search = open_generator(Location.of(digits / "search"), World.on_cpu())
    return search, torch.cat(list(images_of(bench.loader("train")))), next(images_of(bench.loader("test")))[:12]


def flip_aim(search, x):
    t0 = search.classifier(x)
    return search.aim(x, t0, *search.targets.flip(t0, torch.zeros(len(x)).long()), torch.ones(len(x), dtype=torch.bool))


@pytest.mark.parametrize("neighbours", [None, 3])
@torch.no_grad()
def test_the_prototype_is_that_of_the_nearest_other_class(opened, neighbours):
    stored, train, x = opened
    search = PrototypeSearch(stored.settings.but(neighbours=neighbours), stored.task, stored.autoencoder)
    search.study(train.split(100))
    latents, answers, aim = search.latent(train), search.classifier(train).argmax(1), flip_aim(search, x)
    for z, own, prototype in zip(search.latent(x), search.classifier(x).argmax(1), aim.prototype, strict=True):
        candidates = []
        for members in (latents[answers == digit] for digit in range(10) if digit != own):
            near = members[(members - z).norm(dim=1).argsort()[:neighbours]] if neighbours else members.mean(0)[None]
            candidates.append(((near - z).norm(dim=1).mean().item(), near.mean(0)))
        torch.testing.assert_close(prototype, min(candidates, key=lambda pair: pair[0])[1], atol=1e-3, rtol=1e-3)


def test_a_batch_descends_as_the_published_steps_do_for_each_image_alone(opened):
    stored, _, x = opened
    # Weights under which the descent is stable, so that rounding errors do not grow.
    weights = {"reconstruction_weight": 3, "prototype_weight": 0.5, "sparsity_weight": 0.01, "prediction_weight": 2}
    search = PrototypeSearch(stored.settings.but(search_steps=5, **weights), stored.task, stored.autoencoder)
    search.members, x = stored.members, x[:3]
    with torch.no_grad():
        aim = flip_aim(search, x)
        *_, batched = search._descend(x, aim, torch.full((3,), 2.0))
    for image, prototype, ours in zip(x.split(1), aim.prototype, batched.split(1), strict=True):
        source, current, ahead = search.classifier(image).argmax(), image, image
        for step in range(5):
            at = ahead.clone().requires_grad_()
            p = search.classifier.scores(at).softmax(1)[0]
            loss = 2 * (p[source] - p[torch.arange(10) != source].max()).clamp(min=0) + (at - image).square().sum()
            loss += (
                3 * (search.autoencoder(at) - at).square().sum() + 0.5 * (search.latent(at) - prototype).square().sum()
            )
            change = ahead - 0.01 * (1 - step / 5) ** 0.5 * torch.autograd.grad(loss, at)[0] - image
            new = (image + change.sign() * (change.abs() - 0.01).clamp(min=0)).clamp(0, 1)
            current, ahead = new, (new + step / (step + 3) * (new - current)).clamp(0, 1)
        assert (current != image).any()
        torch.testing.assert_close(ours, current, atol=1e-3, rtol=0)


def test_the_search_flips_digits_and_reaches_a_named_class(digits, opened):
    explainer, images = Explainer(digits / "search"), to_bytes(opened[2]).numpy()
    before, flips = explainer.predict(images).argmax(1), explainer.explain(images, search=False)
    assert flips.reached.all() and (explainer.predict(flips.counterfactuals).argmax(1) != before).all()

    # The published weights are for 28 px. On these digits they overshoot, which any class suits but not a named one.
    search, gentle = explainer.engine.search, {"reconstruction_weight": 0, "prototype_weight": 1, "sparsity_weight": 0}
    search.settings = search.settings.but(search_steps=100, **gentle)
    named = explainer.explain(images, target=str(before[0]), search=False)
    assert named.reached.all() and (explainer.predict(named.counterfactuals).argmax(1) == before[0]).all()
    np.testing.assert_array_equal(named.counterfactuals[0], images[0])


def test_a_second_round_never_gives_a_larger_change(opened):
    stored, _, x = opened
    sizes = []
    for rounds in (1, 2):
        search = PrototypeSearch(stored.settings.but(search_rounds=rounds), stored.task, stored.autoencoder)
        search.members = stored.members
        with torch.no_grad():
            change = search.search(x, flip_aim(search, x)).images - x
        sizes.append((0.1 * change.abs() + change.square()).sum((1, 2, 3)))
    assert (sizes[1] <= sizes[0]).all() and (sizes[0] > 0).all()


def test_cfx_explain_keeps_to_its_time_and_gives_each_image_a_status(digits, tmp_path):
    both = digits / "supervised"
    inputs = {"data": digits / "data", "classifier": both, "autoencoder": both, "out": tmp_path / "slow"}
    bench = workbench("prototype-search", search_steps=10**7, search_rate=1e-9, **inputs)

    publish(bench, train(bench), {})
    statuses, began = {}, time.monotonic()
    for name, folder in (("slow", tmp_path / "slow"), ("usual", digits / "search")):
        options = ExplainSettings(search_seconds=0.01 if name == "slow" else None)
        job = Job(str(folder), [str(digits / "data")], str(tmp_path / f"{name}-out"), options)
        job.run()
        with (tmp_path / f"{name}-out/results.csv").open() as file:
            statuses[name] = [row["status"] for row in csv.DictReader(file)]
    assert time.monotonic() - began < 60
    assert statuses["slow"] == ["out of time"] * 180
    assert statuses["usual"].count("reached") > 170


def test_cfx_evaluate_has_the_search_as_a_baseline(digits, tmp_path):
    both = str(digits / "supervised")
    options = EvaluateSettings(
        baselines="prototypes",
        autoencoder=both,
        realism_autoencoder=both,
        search_seconds=0.3,
        images=20,
        report_images=False,
    )
    table = compare([Location.of(digits / "search")], Location.of(tmp_path), options, World.on_cpu())
    assert table["prototypes"]["flip_rate"] > 0.8
    assert set(table["prototypes"]["slides"]) == {"gain", "actionability", "realism", "realism_of_real"}
    report = (tmp_path / "report.html").read_text()
    assert "Realism (Guyomard et al.)" in report and "Latents on a plane" not in report


def test_a_search_has_a_latent_plot_and_no_onnx_file(digits, tmp_path):
    assert "Latents on a plane" in (digits / "search/report.html").read_text()
    assert json.loads((digits / "search/scores.json").read_text())["slides"]["gain"]["mean"] > 0.3
    with pytest.raises(UserError, match="is a search, which has no ONNX form"):
        export_again(Location.of(digits / "search"), Location.of(tmp_path / "a.onnx"), "fp32", {}, World.on_cpu())
