"""Finds the marks that move a classifier. Candidates are screened by pasting them, grouped, and segmented."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.cluster import hierarchy
from torch import Tensor

from cfx_dist import console
from cfx_dist.auditing.cohorts import BATCH, Cohort, Contrast, Predictor
from cfx_dist.auditing.cutouts import Cutouts, train_segmenter
from cfx_dist.auditing.proposals import propose, usual_energy
from cfx_dist.data.transforms import dilate, inpaint, to_float
from cfx_dist.nets.segmenter import Segmenter, shrink

USUAL_IMAGES = 64
ENOUGH = 96  # effective candidates, at which the screening of a class stops
# An effect is a share of the way between the two classes' median log-odds. Any large enough piece of an image has one.
LEAST_EFFECT, EFFECT_PER_AREA = 0.05, 3.0
LEAST_GROUP = 10
GROUPS_PER_CLASS = 3
GROUP_DISTANCE = 1.0
FRAGMENT = 0.4  # of the median area, below which a mask is taken for a stray piece of something else
SAME_MARK = 0.3  # of the pixels of either group's masks, that lie at the other's
# A piece of the scene itself, such as a chest wall, keeps its place, hardly stands out, and has a modest effect.
ANATOMY_OVERLAP, ANATOMY_SALIENCE, ANATOMY_EFFECT = 0.18, 16.0, 0.3
# One that passes for a mark keeps its place even more, and the segmenter cannot help finding it in the other classes.
SCENE_OVERLAP, SCENE_ELSEWHERE = 0.33, 0.4


@dataclass(frozen=True)
class Mark:
    contrast: Contrast
    channel: int  # the segmenter's
    examples: Cutouts  # every one in the class's training images, whatever its effect
    prevalence: float  # the share of those images that have it
    is_part_of_the_scene: bool  # It is tested like any other, but never erased.


def discover_marks(
    cohort: Cohort, contrasts: Sequence[Contrast], predict: Predictor, rng: np.random.Generator
) -> tuple[Segmenter | None, list[Mark]]:
    groups: list[tuple[Contrast, Cutouts]] = []
    for done, contrast in enumerate(contrasts, 1):
        groups += [(contrast, group) for group in _group(*_screen(cohort, contrast, predict, rng))]
        console.progress("Looking for marks", done, len(contrasts))
    if not groups:
        return None, []
    segmenter = train_segmenter([(group, contrast.others(cohort.log_odds)) for contrast, group in groups], rng)
    marks = []
    for contrast in contrasts:
        rows, taken = contrast.members(cohort.log_odds), list[Tensor]()
        if not (channels := [channel for channel, (own, _) in enumerate(groups) if own is contrast]):
            continue
        masks, elsewhere = (
            torch.cat([segmenter(to_float(batch)) > 0.5 for batch in cohort.images[some].split(BATCH)])
            for some in (rows, contrast.others(cohort.log_odds)[:USUAL_IMAGES])
        )
        for channel in channels:
            mask = masks[:, [channel]]
            areas = mask.sum((1, 2, 3)).cpu().numpy()
            found = np.flatnonzero(areas > FRAGMENT * np.median(areas[areas > 0] if areas.any() else 0))
            if len(found) >= LEAST_GROUP and not any(_overlap(mask, other) or _overlap(other, mask) for other in taken):
                taken.append(mask)
                examples = Cutouts(cohort, rows[found], mask[found.tolist()]).with_ink()
                common = elsewhere[:, channel].any((1, 2)).float().mean() > SCENE_ELSEWHERE * (areas > 0).mean()
                scene = bool(common) and _fixedness(examples.masks) > SCENE_OVERLAP
                marks.append(Mark(contrast, channel, examples, len(found) / len(rows), scene))
    return segmenter, marks


def _overlap(first: Tensor, second: Tensor) -> bool:
    return bool((first * dilate(second.float(), 1)).sum() > SAME_MARK * first.sum())


def _screen(
    cohort: Cohort, contrast: Contrast, predict: Predictor, rng: np.random.Generator
) -> tuple[Cutouts, np.ndarray, np.ndarray]:
    """The candidates that move images of the other classes towards the contrast's, by how much, and their salience."""
    members, others, margin = (
        contrast.members(cohort.log_odds),
        contrast.others(cohort.log_odds),
        contrast.margin(cohort.log_odds),
    )
    gap = np.median(margin[members]) - np.median(margin[others])
    usual = usual_energy(shrink(cohort.pixels(others[:USUAL_IMAGES])).cpu().numpy())

    def effects(candidates: Cutouts) -> np.ndarray:
        hosts = rng.choice(others, len(cohort))[candidates.rows]  # An image's candidates compete on the same one.
        pasted = predict.of_each(lambda some: candidates[some].pasted_on(cohort.pixels(hosts[some])), len(hosts))
        return (contrast.margin(pasted) - margin[hosts]) / gap

    found = []
    for some in np.array_split(members, len(members) // BATCH + 1):
        numbers, salience, proposed = propose(shrink(cohort.pixels(some)).cpu().numpy(), usual)
        candidates = Cutouts(cohort, some[numbers], torch.from_numpy(proposed[:, None]).to(cohort.images.device))
        first, needed = effects(candidates), LEAST_EFFECT + EFFECT_PER_AREA * proposed.mean((1, 2))
        best = _without_overlaps(numbers, proposed, first, np.flatnonzero(first > needed / 2))
        mean = (first[best] + effects(candidates[best])) / 2
        kept = best[passed := mean > needed[best]]
        found.append((candidates.rows[kept], proposed[kept], mean[passed], salience[kept]))
        if sum(len(part[0]) for part in found) >= ENOUGH:
            break
    rows, masks, mean, salience = map(np.concatenate, zip(*found, strict=True))
    return Cutouts(cohort, rows, torch.from_numpy(masks[:, None]).to(cohort.images.device)), mean, salience


def _without_overlaps(numbers: np.ndarray, masks: np.ndarray, effects: np.ndarray, hopeful: np.ndarray) -> np.ndarray:
    """Of an image's candidates that overlap, the most effective for its size: the mark without its surroundings."""
    kept: list[int] = []
    for one in hopeful[np.argsort(-effects[hopeful] / masks[hopeful].sum((1, 2)) ** 0.25)]:
        if not any(numbers[other] == numbers[one] and (masks[other] & masks[one]).any() for other in kept):
            kept.append(one)
    return np.array(kept, int)


def _group(candidates: Cutouts, effects: np.ndarray, salience: np.ndarray) -> list[Cutouts]:
    """Groups of one look, the most effective first. Shape is left out, since no two tubes share one."""
    if len(candidates) < LEAST_GROUP:
        return []
    numbers = hierarchy.fclusterdata(_appearance(candidates), GROUP_DISTANCE, "distance", method="average")
    groups = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
    groups = sorted((group for group in groups if len(group) >= LEAST_GROUP), key=lambda group: -effects[group].sum())

    def is_anatomy(group: np.ndarray) -> bool:
        ordinary = np.median(salience[group]) < ANATOMY_SALIENCE and effects[group].mean() < ANATOMY_EFFECT
        return ordinary and _fixedness(candidates.masks[group]) > ANATOMY_OVERLAP

    return [candidates[group] for group in groups if not is_anatomy(group)][:GROUPS_PER_CLASS]


def _fixedness(masks: Tensor) -> float:
    """The share of the other masks that come near a mask's pixel, on average."""
    near = dilate(masks.float(), max(masks.shape[2:]) // 20)
    return float(((near.sum(0) - 1) / (len(masks) - 1) * masks).sum() / masks.sum())


def _appearance(candidates: Cutouts) -> np.ndarray:
    """For each: the direction in colour in which it stands out, and the logarithms of how far, and of its length."""
    x, mask = shrink(candidates.cohort.pixels(candidates.rows)), candidates.masks.float()
    area = mask.sum((2, 3))
    contrast = ((x - inpaint(x, dilate(mask, 1))) * mask).sum((2, 3)) / area
    strength = contrast.square().mean(1, keepdim=True).sqrt() + 1e-3
    length = torch.hypot(mask.amax(2).sum(2), mask.amax(3).sum(2))
    direction = contrast / strength / x.shape[1] ** 0.5
    return torch.cat([1.5 * direction, 0.7 * strength.log2(), 0.6 * length.log2()], 1).cpu().numpy()
