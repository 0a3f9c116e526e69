"""Accuracy in each group of images that a packed column names, such as a site or a device."""

from typing import Any

import numpy as np

from cfx_dist.auditing.cohorts import Contrast
from cfx_dist.classifiers.agreement import truths_of
from cfx_dist.classifiers.outputs import Outputs
from cfx_dist.data.manifest import Manifest, canonical_name
from cfx_dist.evaluation.metrics import wilson_interval

MOST_VALUES = 20
LEAST_IMAGES = 5


def correct_by_class(contrast: Contrast, truths: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """For each image that truly is of the contrast's class, whether it is predicted so."""
    column, sign = contrast.column
    return contrast.classes(log_odds[truths[:, column] == (sign > 0)]) == contrast.target


def group_accuracy(
    outputs: Outputs, manifest: Manifest, labels: np.ndarray, log_odds: np.ndarray
) -> list[dict[str, Any]]:
    """A row for each group and true class, the least accurate first. Pooled, a shortcut's errors would hide."""
    truths, rows = truths_of(outputs, manifest, labels), []
    own = {canonical_name(name) for name in (*outputs.names, *outputs.binary_classes)}
    columns = [
        (label, values)
        for label, values in zip(manifest.labels, labels.T, strict=True)
        if 1 < len(label.classes) <= MOST_VALUES and not own & {*map(canonical_name, [label.name, *label.classes])}
    ]
    for contrast in Contrast.all_of(outputs):
        for label, values in columns:
            for number, value in enumerate(label.classes):
                if (
                    len(hits := correct_by_class(contrast, truths[values == number], log_odds[values == number]))
                    >= LEAST_IMAGES
                ):
                    accuracy, *interval = wilson_interval(hits).values()
                    group = {"column": label.name, "value": value, "true_class": contrast.name, "images": len(hits)}
                    rows.append(group | {"accuracy": accuracy, "interval": interval})
    return sorted(rows, key=lambda row: row["accuracy"])
