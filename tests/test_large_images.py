"""The defaults above 96 px: effort, detail gain, and edits that do not clip."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, images_of, run, run_context

from cfx_dist import Explainer
from cfx_dist.classifiers.outputs import Outputs
from cfx_dist.config.pack import PackSettings
from cfx_dist.config.recipes import load_settings
from cfx_dist.config.run import DataInfo
from cfx_dist.config.sweep import SweepSettings, load_space
from cfx_dist.data.transforms import to_float
from cfx_dist.evaluation.metrics import newly_clipped
from cfx_dist.inference.engine import Generation, apply_edit
from cfx_dist.inference.strength_search import explain_batch
from cfx_dist.methods.base import build_method
from cfx_dist.methods.residual import FREE_HEADROOM, rolled_off
from cfx_dist.nets.pyramid import LATENT_UNITS, LaplacianPyramid
from cfx_dist.packing.pipeline import pack
from cfx_dist.runs.preflight import preflight
from cfx_dist.runs.stages import training_data
from cfx_dist.runs.sweep import Sweep

SEEDS = st.integers(0, 10**6)


def resolved(side, on_gpu=False, **changes):
    settings = load_settings("joint", {"data": "d", "classifier": "c", "out": "o"} | changes)
    return settings.resolve(DataInfo((side, side, 1), 5000), on_gpu)


def test_effort_follows_the_device_unless_it_is_given_and_changes_nothing_for_small_images():
    low, high = resolved(224), resolved(224, on_gpu=True)
    assert (low.effort, low.stem, low.widths, low.steps) == ("low", 7, [16, 32, 48], 1000)
    assert (high.effort, high.stem, high.widths, high.steps) == ("high", 4, [32, 64, 128, 128], 3000)
    assert resolved(224, effort="high") == high and resolved(224, on_gpu=True, effort="low") == low
    assert resolved(96, on_gpu=True).replace(effort="low") == resolved(96)


def test_a_run_stores_its_effort_and_keeps_it_on_another_device(shards, tmp_path):
    settings = load_settings("classifier", {"data": shards, "out": tmp_path})
    assert preflight(settings, gpus=lambda: 1).effort == "high"
    assert preflight(settings, gpus=lambda: 0).effort == "high"


def test_a_sweep_keeps_its_effort_and_one_of_format_1_goes_on_as_it_began(shards, classifier_run, tmp_path):
    base = load_settings("joint", {"data": shards, "classifier": classifier_run, "out": tmp_path})

    def claimed(gpus):
        return Sweep.claim(base, load_space("loss-weights", base), SweepSettings(), lambda: gpus).base

    assert claimed(0).effort == claimed(1).effort == "low"
    added = ("effort", "twin_size", "detail_bands", "clipping_weight", "clipping_limit", "consistency_share")
    added += ("consistency_margin",)
    stored = {
        key: value for key, value in json.loads((tmp_path / "sweep.json").read_text()).items() if key not in added
    }
    del stored["checksum"]
    (tmp_path / "sweep.json").write_text(json.dumps(stored | {"format_version": 1}))
    assert [getattr(claimed(0), key) for key in added] == ["high", 0, 0, 0, 1, 1, 12]


@given(seed=SEEDS, height=st.integers(9, 50), width=st.integers(9, 50), stride=st.integers(2, 9))
def test_detail_is_left_alone_without_a_move_and_has_a_value_for_each_cell(seed, height, width, stride):
    x, detail = torch.rand(2, 3, height, width, generator=torch.manual_seed(seed)), LaplacianPyramid(3, stride)
    contrast = detail.contrast(bands := detail.split(x))
    assert contrast.shape == (2, 3, -(-height // stride), -(-width // stride))
    assert not detail.rescale(bands, torch.zeros_like(contrast)).any()


@pytest.mark.parametrize("gain", [0.7, 1.4])
def test_a_move_scales_fine_detail_by_about_what_it_asks_and_keeps_the_brightness(gain):
    x, detail = 0.3 + 0.4 * torch.rand(1, 1, 64, 64, generator=torch.manual_seed(0)), LaplacianPyramid(3, 16)
    moved = x + detail.rescale(detail.split(x), torch.full((1, 3, 4, 4), LATENT_UNITS * float(np.log(gain))))
    assert (moved.std() / x.std()).item() == pytest.approx(gain, rel=0.05)
    assert moved.mean().item() == pytest.approx(x.mean().item(), abs=0.002)


@given(x=st.floats(0, 1), edit=st.floats(-3, 3), more=st.floats(0, 1))
def test_an_edit_rolls_off_before_black_and_white_and_a_small_one_is_untouched(x, edit, more):
    first, second = rolled_off(torch.tensor(x), torch.tensor([edit, edit + more])).tolist()
    assert -1e-5 <= x + first <= x + second + 1e-5 <= 1 + 2e-5
    if abs(edit) < FREE_HEADROOM * ((1 - x if edit > 0 else x) - 1 / 255):
        assert first == pytest.approx(edit, abs=1e-6)


class NeverConvinced:
    outputs = Outputs(kind="binary", names=["y"], explained=[0], thresholds=[0.5], units=[1])

    def __init__(self, clipping_limit):
        self.clipping_limit = clipping_limit

    def predict_log_odds(self, images):
        return images.mean((1, 2, 3))[:, None] / 255 - 2


@given(seed=SEEDS, limit=st.floats(0, 0.1), channels=st.sampled_from([1, 3]))
def test_the_search_stops_before_it_clips_and_says_not_reached(seed, limit, channels):
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 256, (3, 16, 16, channels), np.uint8)
    edits = (rng.uniform(0, 0.45, images.shape) * (1 - images / 255)).astype("f4")

    def searched(engine):
        redrawn, output = apply_edit(images, edits), np.zeros(3, int)
        first = Generation(
            redrawn, edits, engine.predict_log_odds(images), engine.predict_log_odds(redrawn), np.full(3, 9.0), output
        )
        engine.generate = lambda *_: first
        return explain_batch(engine, images, np.full(3, np.nan), output)

    limited, free = searched(NeverConvinced(limit)), searched(NeverConvinced(1))
    assert not limited.reached.any() and (limited.strength > 1).all()
    assert newly_clipped(images, limited.counterfactuals).max() <= limit
    assert newly_clipped(images, free.counterfactuals).min() > 0.15


def test_only_pixels_that_the_edit_took_to_black_or_white_count_as_newly_clipped():
    images, redrawn = (np.uint8(row).reshape(1, 1, 5, 1) for row in ([0, 255, 9, 9, 0], [0, 255, 0, 254, 255]))
    assert newly_clipped(images, redrawn).tolist() == [0.4]


@pytest.mark.slow
def test_large_colour_images_of_an_odd_size_go_from_training_to_the_exported_file(tmp_path):
    data, out = tmp_path / "shards", tmp_path / "run"
    pack("phantom", data, PackSettings(size="101x75", count=120, channels="colour"), mapper=map)

    def brightness(images):
        return 200 * (images.mean((1, 2, 3)) - middle)

    middle = np.median(images_of(data, "train").mean((1, 2, 3))) / 255
    values = {"data": data, "classifier": {"path": "<python>", "check_accuracy": False}, "out": out}
    short = {key: TINY[key] for key in ("steps", "batch_size", "twin_steps")}
    scores = run("joint", brightness, **values, **short, report_images=False)
    assert scores["newly_clipped"] <= 0.02
    explainer, images = Explainer(out, brightness), images_of(data)
    assert explainer.card.clipping_limit == 0.02
    flipped = explainer.explain(images, search=False)
    assert flipped.edits.any()
    assert np.array_equal(explainer.explain(images, flipped.before[:, 0]).counterfactuals, images)


def test_the_classifier_sees_its_share_of_a_batch_once_and_unwarped(shards, classifier_run, tmp_path):
    values = TINY | {"consistency_share": 0.25, "augment": True, "precision": "fp32"}
    ctx = run_context("joint", data=shards, classifier=classifier_run, out=tmp_path, **values)
    method, batch, seen = build_method(ctx.settings, ctx.task), ctx.train.first(16), []
    method.setup(training_data(ctx))
    expected = ctx.task.predict(to_float(batch.images))
    ctx.classifier.network.module.register_forward_hook(lambda _, given, scores: seen.append(len(scores)))
    inputs = method.prepare(batch)
    method(inputs, ("consistency",))
    assert seen == [4]
    assert torch.allclose(inputs["t0"], expected, atol=1e-4)
    unwarped = (inputs["x"] == batch.images.permute(0, 3, 1, 2) / 255).flatten(1).all(1)
    assert unwarped[:4].all() and not unwarped.all()
