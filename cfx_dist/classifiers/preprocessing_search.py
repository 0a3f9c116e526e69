"""Tries the usual other preprocessings, since a wrong one often costs accuracy without any other sign."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfx_dist.classifiers.agreement import Agreement, agreement, rows_of_each_class
from cfx_dist.classifiers.factory import UNSCALED, build_preprocess
from cfx_dist.classifiers.frozen import Classifier
from cfx_dist.data.transforms import to_float

CLEAR_GAIN, LEAST_AREA = 0.08, 0.7
SCREENED, CONFIRMED = 32, 2  # images on which every alternative is tried, and alternatives that get all the images
SIZES = (32, 64, 128, 224)
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def _alternatives(now: dict[str, Any], x: Tensor) -> Iterator[dict[str, Any]]:
    """Changes to the preprocessing `now`: of the values, the order of the colours, or the size."""
    colour = now["channels"] == 3
    scales: list[dict[str, Any]] = [{"pixel_range": [0, 1]}, {"pixel_range": [0, 255]}, {"pixel_range": [-1, 1]}]
    scales.append(IMAGENET if colour else {key: [round(float(np.mean(value)), 3)] for key, value in IMAGENET.items()})
    scales.append({"mean": [round(x.mean().item(), 3)], "std": [max(round(x.std().item(), 3), 0.001)]})
    if colour:  # Keras' ResNet and VGG, after Caffe
        scales.append({"pixel_range": [0, 255], "mean": [103.939, 116.779, 123.68], "channel_order": "bgr"})
    else:  # TorchXRayVision
        scales.append({"pixel_range": [-1024, 1024]})
    changes = [UNSCALED | scale for scale in scales]
    if colour and x.shape[1] == 3:
        changes.append({"channel_order": "rgb" if now["channel_order"] == "bgr" else "bgr"})
    changes += [{"size": list(size)} for size in dict.fromkeys([tuple(x.shape[2:]), *((side, side) for side in SIZES)])]
    for change in changes:
        if differing := {key: value for key, value in change.items() if not np.array_equal(value, now[key])}:
            yield differing


@torch.no_grad()
def better_preprocessing(
    classifier: Classifier,
    now: dict[str, Any],
    images: Tensor,
    truths: np.ndarray,
    current: Agreement,
    either_way: bool,
) -> tuple[Agreement, dict[str, Any]] | None:
    """Settings under which the classifier is clearly better. With `either_way`, its two classes may swap."""
    gain = max(CLEAR_GAIN, 1 / math.sqrt(current.support))
    if images.ndim != 4 or min(current.accuracy, current.area) > 1 - gain:
        return None

    def tried(change: dict[str, Any], rows: np.ndarray) -> Agreement:
        preprocess, nothing = build_preprocess(now | change).to(images.device), Agreement(0, 0, 0)
        try:
            scores = [classifier.network(preprocess(to_float(part)).contiguous()) for part in images[rows].split(32)]
            log_odds = classifier.readout(torch.cat(scores)).cpu().numpy()
        except Exception:  # the user's model may raise anything at another size
            return nothing
        if log_odds.shape != truths[rows].shape:
            return nothing
        found = (agreement(classifier.outputs, sign * log_odds, truths[rows], 1) for sign in (1, -1)[: 1 + either_way])
        return max((each or nothing for each in found), key=lambda each: each.area)

    explained = classifier.outputs.explained
    few = rows_of_each_class(truths[:, explained], max(1, SCREENED // 2 // len(explained)))
    screened = [(tried(change, few), change) for change in _alternatives(now, to_float(images[:SCREENED]))]
    screened.sort(key=_rank)
    hopeful = [change for first, change in screened if first.area >= LEAST_AREA and first.total > current.total]

    def is_better(found: Agreement) -> bool:
        # Another scale may merely move the threshold, so it must not rank the images worse.
        more_accurate = found.accuracy >= current.accuracy + gain and found.area >= current.area - 0.01
        return found.area >= current.area + gain or (more_accurate and classifier.outputs.kind != "regression")

    confirmed = [(tried(change, np.arange(len(images))), change) for change in hopeful[:CONFIRMED]]
    if not any(is_better(found) for found, _ in confirmed):
        return None
    # The run stops here, so there is time to find the best advice.
    confirmed += [(tried(change, np.arange(len(images))), change) for change in hopeful[CONFIRMED:]]
    return min((pair for pair in confirmed if is_better(pair[0])), key=_rank)


def _rank(pair: tuple[Agreement, dict[str, Any]]) -> float:
    """The best first, and of two that are about as good, the one that changes fewer settings."""
    return 0.005 * len(pair[1]) - pair[0].total
