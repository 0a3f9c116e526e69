"""Tells a mark that moves the classifier from one that only looks like it and lies in the same images."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from cfx_dist.auditing.cohorts import Predictor
from cfx_dist.auditing.cutouts import Cutouts, MarkGroup
from cfx_dist.data.transforms import dilate

REACH = 1 / 32  # of the longer side: pieces within twice this are one object, such as the letters of a word
SMALLEST = 0.25  # of the largest object's area, below which another is a speck
LEAST_IMAGES, MOST_IMAGES, LEAST_SHARE = 10, 96, 0.2  # that hold two objects
LEAST_EFFECT, IGNORED = 0.05, 0.1  # of the stronger object, and the weaker one's share of that


def split_by_effect(group: MarkGroup, masks: Tensor, predict: Predictor) -> list[MarkGroup]:
    """`group`, or two in its place if the segmenter's `masks` of its class often hold an object with no effect.

    Copies of one mark differ in effect by their positions, but in most images far less than that.
    """
    contrast, cohort = group.contrast, group.marks.cohort
    pairs = {row: pair for row, pair in enumerate(map(_two_largest, masks)) if pair is not None}
    if len(pairs) < max(LEAST_IMAGES, LEAST_SHARE * int(masks.flatten(1).any(1).sum())):
        return [group]
    taken = list(pairs)[:MOST_IMAGES]
    rows = contrast.members(cohort.log_odds)[taken]
    objects = Cutouts(cohort, rows.repeat(2), torch.cat([pairs[row] for row in taken]))
    hosts = np.resize(contrast.others(cohort.log_odds), len(rows)).repeat(2)
    effects = objects.effects(hosts, contrast, predict)
    weaker, stronger = (effects.reshape(-1, 2).argsort(1) + 2 * np.arange(len(rows))[:, None]).T
    apart = (effects[stronger] > LEAST_EFFECT) & (np.abs(effects[weaker]) < IGNORED * effects[stronger])
    if apart.mean() <= 0.5:
        return [group]
    used, ignored = objects[stronger[apart]], objects[weaker[apart]]
    return [group._replace(marks=used, hard_negatives=ignored), group._replace(marks=ignored, hard_negatives=used)]


def _two_largest(mask: Tensor) -> Tensor | None:
    """The masks [2, 1, h, w] of the largest objects in `mask` [1, h, w], if it has two."""
    near = dilate(mask[None].float(), max(round(REACH * max(mask.shape)), 1))[0, 0]
    labels = torch.tensor(ndimage.label(near.cpu().numpy())[0], device=mask.device) * mask[0]
    areas, order = labels.flatten().bincount(minlength=3)[1:].topk(2)
    return labels == order.view(2, 1, 1, 1) + 1 if areas[1] > SMALLEST * areas[0] else None
