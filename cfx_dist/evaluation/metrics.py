"""Metrics as plain functions of arrays."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.stats import binomtest
from sklearn.metrics import r2_score

JPEG_QUALITY = 75
VISIBLE = 0.04  # an edit of ten grey levels


def wilson_interval(hits: np.ndarray) -> dict[str, float]:
    """A rate, with its 95% interval."""
    if not len(hits):
        return {"rate": 0.0, "low": 0.0, "high": 1.0}
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return {"rate": float(hits.mean()), "low": float(low), "high": float(high)}


def r_squared(wanted: np.ndarray, achieved: np.ndarray) -> float:
    """Over all columns together. It is 0 for a single row."""
    pair = wanted.astype(np.float64), np.nan_to_num(achieved).astype(np.float64)
    return float(r2_score(*pair, multioutput="variance_weighted")) if len(wanted) > 1 else 0.0


def as_float(images: np.ndarray) -> np.ndarray:
    return images.astype(np.float32) / 255 if images.dtype == np.uint8 else images


def newly_clipped(images: np.ndarray, counterfactuals: np.ndarray) -> np.ndarray:
    """For each 8-bit image, the share of its pixels with a channel that the edit took to 0 or 255."""
    clipped = ((counterfactuals == 0) | (counterfactuals == 255)) & (counterfactuals != images)
    return clipped.any(3).mean((1, 2))


def energy_inside(edits: np.ndarray, regions: np.ndarray) -> float:
    """The share of the squared `edits` [N, H, W, C] inside `regions` [N, H, W], over the images that have one."""
    energy = np.nan_to_num(np.square(edits).sum(3))
    return float(energy[regions].sum() / max(energy[regions.any((1, 2))].sum(), 1e-12))


def through_jpeg(images: np.ndarray) -> np.ndarray:
    def one(image: np.ndarray) -> np.ndarray:
        stream = io.BytesIO()
        Image.fromarray(image.squeeze(2) if image.shape[2] == 1 else image).save(stream, "JPEG", quality=JPEG_QUALITY)
        return np.asarray(Image.open(stream)).reshape(image.shape)

    return np.stack([one(image) for image in images])


def smoothed(edits: np.ndarray) -> np.ndarray:
    """Edits [N, H, W, C], blurred by a 64th of their width."""
    return gaussian_filter(edits, edits.shape[2] / 64, axes=(1, 2))


def cout(
    images: np.ndarray, counterfactuals: np.ndarray, margin: Callable[[np.ndarray], np.ndarray], steps: int = 10
) -> float:
    """The counterfactual transition score (Khorram and Li, 2022), from -1 to 1.

    Pixels are switched to the counterfactual's, the most changed first. This is the area under `margin`, the target's
    probability less the source's, along the way: high when a few pixels carry the whole change.
    """
    change = np.abs(as_float(counterfactuals) - as_float(images)).sum(3)
    order = (-change.reshape(len(images), -1)).argsort(1, kind="stable").argsort(1).reshape(*change.shape, 1)
    shares = np.linspace(0, 1, steps + 1)
    curve = [margin(np.where(order < part * change[0].size, counterfactuals, images)).mean() for part in shares]
    return float(np.trapezoid(curve, shares))


def kernel_distance(first: np.ndarray, second: np.ndarray) -> float:
    """The unbiased squared MMD of two sets of features under a cubic kernel, as in KID. Alike sets give about 0."""

    def kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a.astype(np.float64) @ b.T / a.shape[1] + 1) ** 3

    def within(a: np.ndarray) -> float:
        values = kernel(a, a)
        return float((values.sum() - values.trace()) / (len(a) * (len(a) - 1)))

    return within(first) + within(second) - 2 * float(kernel(first, second).mean())
