"""The numpy readout, which `Explainer` uses without torch, against the torch one, which training uses."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfx_dist.classifiers.frozen import Readout
from cfx_dist.classifiers.outputs import Outputs

CASES = [("binary", 1), ("binary", 2), ("softmax", 4), ("labels", 3), ("regression", 2)]


@pytest.mark.parametrize(("kind", "width"), CASES)
@given(seed=st.integers(0, 10**6), spread=st.sampled_from([0.1, 3, 60]), probabilities=st.booleans())
def test_both_give_the_same_log_odds_and_values(kind, width, seed, spread, probabilities):
    rng, count = np.random.default_rng(seed), 1 if kind == "binary" else width
    thresholds = [0.5] * count if kind == "softmax" else rng.uniform(0.05, 0.95, count)
    units = rng.uniform(0.1, 10, count) if kind == "regression" else [1] * count
    outputs = Outputs(kind=kind, names=list("abcd"[:count]), explained=[0], thresholds=thresholds, units=units)
    scores = torch.tensor(rng.normal(0, spread, (20, width)), dtype=torch.float32)
    if probabilities := probabilities and kind != "regression":  # the widest spread gives exact zeros and ones
        scores = scores.softmax(1) if kind != "labels" and width > 1 else scores.sigmoid()
    readout = Readout(outputs, probabilities)
    log_odds = outputs.read_out(scores.numpy(), probabilities)
    np.testing.assert_allclose(log_odds, readout(scores), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(outputs.to_value(log_odds), readout.to_value(readout(scores)), rtol=1e-4, atol=1e-4)


def test_a_softmax_is_read_as_each_class_against_the_rest():
    outputs = Outputs(kind="softmax", names=list("abc"), explained=[0, 1], thresholds=[0.5] * 3, units=[1] * 3)
    log_odds = outputs.read_out(np.log([[1, 2, 5], [np.nan, 1, 1]]), probabilities=False)
    assert np.exp(log_odds[0]) == pytest.approx([1 / 7, 2 / 6, 5 / 3])
    assert outputs.predicted_class(log_odds, 0).tolist() == [2, -1]
