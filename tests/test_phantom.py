"""The phantom's features lie where it says, and the built-in sets are what their names promise."""

import numpy as np
import pandas as pd
import pytest
from pack_support import contents, packed

from cfx_dist.packing.sources.phantom import draw


def drawn(seed, size, effusion=False, tag=False):
    return draw(np.random.default_rng(seed), size, effusion=effusion, tag=tag)


@pytest.mark.parametrize(("size", "seeds"), [(32, 30), (64, 30), (320, 2)])
@pytest.mark.parametrize("feature", ["effusion", "tag"])
def test_a_feature_brightens_its_region_and_nothing_else(size, seeds, feature):
    for seed in range(seeds):
        without, with_it = drawn(seed, size), drawn(seed, size, **{feature: True})
        region = without.regions[feature]
        change = with_it.values[..., 0].astype(int) - without.values[..., 0]
        assert np.array_equal(region, with_it.regions[feature])
        assert not change[~region].any()
        assert change[region].mean() > 25


def test_fluid_lies_at_the_base_of_one_lung_and_varies():
    regions = np.array([drawn(seed, 64).regions["effusion"] for seed in range(40)])
    assert not regions[:, :, 33:].any() and not regions[:, :20].any()
    areas = regions.mean(axis=(1, 2))
    assert areas.min() > 0.015 and areas.max() > 1.5 * areas.min()


@pytest.mark.parametrize(("name", "agreement"), [("phantom-tagged", 0.9), ("phantom-independent", 0.5)])
def test_the_tag_goes_with_the_effusion_as_often_as_promised(tmp_path, name, agreement):
    manifest = packed(name, tmp_path, count=120, size="24x32")
    found = contents(tmp_path)
    assert manifest.finding == "effusion" and found["label:effusion"].mean() == 0.5
    assert (found["label:effusion"] == found["label:tag"]).mean() == agreement


def test_stored_regions_follow_the_order_of_the_samples(tmp_path):
    packed("phantom", tmp_path, count=100, size=32)
    names = pd.read_parquet(tmp_path / "train.parquet")["name"]
    truth = [drawn([0, int(name[-5:])], 32) for name in names]
    with np.load(tmp_path / "train.regions.npz") as regions:
        assert np.array_equal(regions["effusion"], [phantom.regions["effusion"] for phantom in truth])
        assert np.array_equal(regions["tag"], [phantom.regions["tag"] for phantom in truth])


def test_digits_are_ten_classes_at_32_pixels(tmp_path):
    manifest = packed("digits", tmp_path, count=60, size=None)
    assert manifest.shape == [32, 32, 1] and manifest.labels[0].classes == list("0123456789")
