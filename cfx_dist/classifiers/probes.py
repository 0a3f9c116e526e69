"""Knows a classifier by its predictions for a few fixed images, where no file's hash can. Needs no torch."""

from collections.abc import Sequence

import numpy as np

from cfx_dist.classifiers.outputs import Outputs

PROBES = 12
TOLERANCE = 0.005  # of the largest score: other devices and libraries round differently
SATURATED = {"logits": 30, "probabilities": 9}  # log-odds beyond these are lost to rounding

Probe = list[list[float]]


def probe_images(shape: Sequence[int]) -> np.ndarray:
    """Waves from dark to bright and from coarse to fine. They follow from a formula, so they hold nobody's data."""
    number = np.arange(PROBES).reshape(-1, *[1] * len(shape))
    axes = np.meshgrid(*(np.arange(length) / length for length in shape), indexing="ij")
    phase = sum((1 + (number * (axis + 2) + axis) % 7) * place for axis, place in enumerate(axes))
    waves = np.sin(2 * np.pi * phase + number)
    if len(shape) == 1:
        return (waves * (1 + number) / 4).astype(np.float32)
    return np.rint(255 * (0.15 + 0.7 * number / (PROBES - 1) + 0.149 * waves)).astype(np.uint8)


def as_probe(outputs: Outputs, log_odds: np.ndarray, returns: str) -> Probe:
    """The explained outputs' logits, or a regressor's values."""
    scores = np.nan_to_num(outputs.to_scores(log_odds))[:, outputs.explained]
    return (scores if outputs.kind == "regression" else scores.clip(-SATURATED[returns], SATURATED[returns])).tolist()


def is_same_classifier(stored: Probe | None, found: Probe | None) -> bool:
    """Without a probe on either side, there is nothing to go by."""
    if stored is None or found is None:
        return True
    if np.shape(stored) != np.shape(found):
        return False
    return bool((np.abs(np.subtract(stored, found)) <= TOLERANCE * np.abs(stored).max(0)).all())
