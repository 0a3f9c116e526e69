"""Each metric of the two papers, on a case whose answer is known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.cross_decomposition import CCA

from cfx_dist.evaluation import latents
from cfx_dist.papers import extras


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda columns: rng.normal(size=(4000, columns))


def test_latent_correlation_is_the_mean_squared_correlation(normal):
    y = normal(1)
    # A copy, a mixture with as much noise as signal, pure noise, and a variable that is dead.
    z = np.hstack([3 - 2 * y, y + normal(1), normal(1), np.ones_like(y)])
    assert latents.latent_correlation(z, y) == pytest.approx((1 + 0.5 + 0 + 0) / 4, abs=0.01)


def test_conditional_accuracy_finds_what_no_single_variable_shows(normal):
    def pair(noise):
        y, mask = normal(1), 30 * normal(1)
        return np.hstack([mask + y + noise * normal(1), mask]) + 7, y

    assert latents.latent_correlation(*pair(0)) < 0.01
    assert latents.conditional_accuracy(pair(0), pair(0)) == pytest.approx(1)
    assert latents.conditional_accuracy(pair(1), pair(1)) == pytest.approx(0.5, abs=0.03)


def test_conditional_accuracy_is_scored_on_the_test_pair(normal):
    z = normal(1)
    assert latents.conditional_accuracy((z, z), (z, -z)) == pytest.approx(-3, abs=0.02)


def test_mean_canonical_correlation_counts_shared_directions(normal):
    z, mixing = normal(4), normal(4)[:4]
    assert latents.mean_canonical_correlation(z, z @ mixing + 5) == pytest.approx(1)
    assert latents.mean_canonical_correlation(z, np.hstack([z[:, :2], normal(2)]) @ mixing) == pytest.approx(
        0.5, abs=0.02
    )
    assert latents.mean_canonical_correlation(z, z * [1, 1, 1, 0]) == pytest.approx(0.75)


def test_mean_canonical_correlation_agrees_with_scikit_learn(normal):
    first = normal(3)
    second = first * [3, 1, 0.3] + normal(3)
    scores = CCA(3, tol=1e-10).fit_transform(first, second)
    theirs = np.mean([np.corrcoef(scores[0][:, k], scores[1][:, k])[0, 1] for k in range(3)])
    assert latents.mean_canonical_correlation(first, second) == pytest.approx(theirs, abs=1e-4)


def test_disentanglement_is_about_codes_and_completeness_about_factors():
    importance = np.array([[0.5, 0.0], [0.5, 0.5], [0.0, 0.5], [0.0, 1e-12]])
    assert latents.disentanglement(importance) == pytest.approx([1, 0, 1, 1])
    assert latents.completeness(importance) == pytest.approx([0.5, 0.5])  # two of four codes: 1 - log 2 / log 4


def test_importances_are_summed_over_each_group_of_codes(normal):
    factors = normal(2)[:500]
    rest = np.hstack([normal(2)[:500], factors[:, 1:] ** 3])
    assert latents.importances([factors[:, :1], rest], factors) == pytest.approx(np.eye(2), abs=0.02)


def test_thesis_scores_of_a_generator_that_misses_by_a_tenth():
    def metric_terms(x, turn, share):
        losses = {"reconstruction_loss": 0 * share + 2, "latent_reconstruction_loss": 0 * share + 3}
        return losses | {"latent": x, "condition": x[:, :1], "target": share, "achieved": share + 0.1}

    batches = torch.randn(2, 10, 1000, 2, generator=torch.Generator().manual_seed(0))
    loaders = (SimpleNamespace(floats=lambda _, split=split: split) for split in batches)
    assert extras.thesis_scores(SimpleNamespace(metric_terms=metric_terms), *loaders) == pytest.approx(
        {
            "reconstruction_loss": 2,
            "latent_reconstruction_loss": 3,
            "consistency_loss": 0.01,
            "consistency_r2": 1 - 0.01 * 12,  # a uniform target's variance is a twelfth
            "latent_conditional_correlation": 0.5,
            "conditional_accuracy": 1,
        },
        rel=0.005,
    )


def test_gain_is_the_rise_of_the_class_that_an_image_was_sent_to():
    to = np.array([2])
    result = SimpleNamespace(
        before=np.array([[0.9, 0.0, 0.1]]), after=np.array([[0.2, 0.1, 0.7]]), output=to, wanted=to
    )
    assert extras.gain(SimpleNamespace(kind="softmax"), result) == pytest.approx([0.6])
    before, after = np.array([[0.9], [0.2]]), np.array([[0.4], [0.6]])
    result = SimpleNamespace(before=before, after=after, output=np.zeros(2, int), wanted=np.array([0, 1]))
    assert extras.gain(SimpleNamespace(kind="binary"), result) == pytest.approx([0.5, 0.4])


def test_actionability_and_realism_are_sums_over_an_image():
    images = np.full((1, 4, 4, 1), 255, np.uint8)
    changed = images.copy()
    changed[0, 0], changed[0, 1, 0] = 0, 204
    assert extras.actionability(images, changed) == pytest.approx([4.2])
    assert extras.realism(lambda x: x / 2, torch.ones(2, 1, 4, 4)).tolist() == [4, 4]
