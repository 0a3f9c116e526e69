"""Finds the marks that move a classifier or plainly go with a class. Candidates are screened, grouped and segmented."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from scipy import ndimage
from scipy.cluster import hierarchy
from torch import Tensor

from cfx_dist import console
from cfx_dist.auditing.cohorts import BATCH, Cohort, Contrast, Predictor
from cfx_dist.auditing.cutouts import Cutouts, MarkGroup, train_segmenter
from cfx_dist.auditing.hard_negatives import split_by_effect
from cfx_dist.auditing.proposals import propose, salience_maps, usual_energy
from cfx_dist.data.transforms import dilate, inpaint, to_float
from cfx_dist.nets.segmenter import Segmenter, shrink

USUAL_IMAGES = 64
ENOUGH = 96  # effective candidates, at which the screening of a class stops
# Any large enough piece of an image has an effect.
LEAST_EFFECT, EFFECT_PER_AREA = 0.05, 3.0
# A candidate is kept whatever its effect if it stands out this much more than anything in most of the other images.
OUTLIER_FACTOR, OUTLIER_QUANTILE = 2.0, 0.7
LEAST_GROUP = 10
LEAST_HALF_WAY = 4  # The screening stops half way if no group has this many effective candidates by then.
GROUPS_PER_CLASS = 3
GROUP_DISTANCE, PURE, LARGEST_MEMBER = 1.0, 0.7, 2.0
FRAGMENT = 0.4  # of the lower quartile of its areas, below which a mask is taken for a stray piece of something else
SAME_MARK = 0.3  # of the pixels of either group's masks, that lie at the other's
# A piece of the scene itself, such as a chest wall, keeps its place, hardly stands out, and has a modest effect.
ANATOMY_OVERLAP, ANATOMY_SALIENCE, ANATOMY_EFFECT = 0.18, 16.0, 0.3
# One that passes for a mark keeps its place even more. The segmenter cannot help finding it in the other classes,
# unless a lesion hides it there, and then the classes also differ around it.
SCENE_OVERLAP, SCENE_ELSEWHERE, SCENE_DIFFERENCE = 0.33, 0.4, 0.65


@dataclass(frozen=True)
class Mark:
    contrast: Contrast
    channel: int  # the segmenter's
    examples: Cutouts  # every one in the class's training images, whatever its effect
    prevalence: float  # the share of those images that have it
    elsewhere: float  # the same among the other classes
    least_area: float  # of a mask, in the segmenter's pixels
    is_part_of_the_scene: bool  # It is tested like any other, but never erased.

    @cached_property
    def overlap(self) -> float:
        """How far its masks lie at the same place."""
        return _fixedness(self.examples.masks)


def discover_marks(
    cohort: Cohort, contrasts: Sequence[Contrast], predict: Predictor, rng: np.random.Generator
) -> tuple[Segmenter | None, list[Mark]]:
    groups: list[MarkGroup] = []
    for done, contrast in enumerate(contrasts, 1):
        clusters = _group(*_screen(cohort, contrast, predict, rng))
        groups += [MarkGroup(contrast, cluster, len(cluster)) for cluster in clusters]
        console.progress("Looking for marks", done, len(contrasts))
    if not groups:
        return None, []
    segmenter, own_masks = _segmented(groups, rng)
    split = [
        part for group, masks in zip(groups, own_masks, strict=True) for part in split_by_effect(group, masks, predict)
    ]
    if len(split) > len(groups):
        segmenter, own_masks = _segmented(groups := split, rng)
    marks = []
    for contrast in contrasts:
        rows, others, taken = contrast.members(cohort.log_odds), contrast.others(cohort.log_odds), list[Tensor]()
        if not (channels := [channel for channel, group in enumerate(groups) if group.contrast is contrast]):
            continue
        elsewhere = _masks(segmenter, cohort.images[others[:USUAL_IMAGES]])
        for channel in sorted(channels, key=lambda channel: -groups[channel].support):  # The larger claims an overlap.
            mask = own_masks[channel]
            areas = mask.sum((1, 2, 3)).cpu().numpy()
            known = areas[np.isin(rows, groups[channel].marks.rows) & (areas > 0)]
            found = np.flatnonzero(areas > (least := FRAGMENT * float(np.quantile(known if len(known) else 0, 0.25))))
            if len(found) >= LEAST_GROUP and not any(_overlap(mask, other) or _overlap(other, mask) for other in taken):
                taken.append(mask)
                examples = Cutouts(cohort, rows[found], mask[found.tolist()]).with_ink()
                common = elsewhere[:, channel].any((1, 2)).float().mean() > SCENE_ELSEWHERE * (areas > 0).mean()
                scene = _fixedness(examples.masks) > SCENE_OVERLAP and (
                    bool(common) or _difference_around(examples, others) > SCENE_DIFFERENCE
                )
                shares = len(found) / len(rows), float((elsewhere[:, channel].sum((1, 2)) > least).float().mean())
                marks.append(Mark(contrast, channel, examples, *shares, least, scene))
    return segmenter, marks


def _segmented(groups: Sequence[MarkGroup], rng: np.random.Generator) -> tuple[Segmenter, list[Tensor]]:
    """A segmenter with a channel for each group, and that channel's masks of the images of the group's class."""
    segmenter, cohort, masks = train_segmenter(groups, rng), groups[0].marks.cohort, []
    for contrast, channels in groupby(range(len(groups)), lambda channel: groups[channel].contrast):
        found = _masks(segmenter, cohort.images[contrast.members(cohort.log_odds)])
        masks += [found[:, [channel]] for channel in channels]
    return segmenter, masks


def _masks(segmenter: Segmenter, images: Tensor) -> Tensor:
    return torch.cat([segmenter(to_float(batch)) > 0.5 for batch in images.split(BATCH)])


def _overlap(first: Tensor, second: Tensor) -> bool:
    return bool((first * dilate(second.float(), 1)).sum() > SAME_MARK * first.sum())


def _screen(
    cohort: Cohort, contrast: Contrast, predict: Predictor, rng: np.random.Generator
) -> tuple[Cutouts, np.ndarray, np.ndarray]:
    """The candidates that move the other classes towards the contrast's or are outliers, with effects and salience."""
    members, others = contrast.members(cohort.log_odds), contrast.others(cohort.log_odds)
    usual = usual_energy(plain := shrink(cohort.pixels(others[:USUAL_IMAGES])).cpu().numpy())
    outlying = OUTLIER_FACTOR * np.quantile(salience_maps(plain, usual)[1].max((1, 2, 3)), OUTLIER_QUANTILE)

    def effects(candidates: Cutouts) -> np.ndarray:
        hosts = rng.choice(others, len(cohort))[candidates.rows]  # An image's candidates compete on the same one.
        return candidates.effects(hosts, contrast, predict)

    def as_cutouts(rows: np.ndarray, masks: np.ndarray) -> Cutouts:
        return Cutouts(cohort, rows, torch.from_numpy(masks[:, None]).to(cohort.images.device))

    found, batches = [], np.array_split(members, math.ceil(len(members) / BATCH))
    for done, some in enumerate(batches, 1):
        numbers, salience, proposed = propose(shrink(cohort.pixels(some)).cpu().numpy(), usual)
        candidates = as_cutouts(some[numbers], proposed)
        effect, needed = effects(candidates), LEAST_EFFECT + EFFECT_PER_AREA * proposed.mean((1, 2))
        hopeful = np.flatnonzero(effect > needed / 2)
        # Of those that overlap, the most effective for its size is the mark without its surroundings.
        best = _without_overlaps(
            numbers, proposed, hopeful[np.argsort(-(effect / proposed.sum((1, 2)) ** 0.25)[hopeful])]
        )
        effect[best] = (effect[best] + effects(candidates[best])) / 2
        passed = best[effect[best] > needed[best]]
        outliers = _most_contrasting(candidates, np.flatnonzero(salience > outlying / 2))
        in_outlying_image = np.isin(numbers[outliers], numbers[salience > outlying])
        outliers = outliers[in_outlying_image]
        kept = _without_overlaps(numbers, proposed, np.concatenate([passed, outliers]))
        found.append((candidates.rows[kept], proposed[kept], effect[kept], salience[kept], np.isin(kept, passed)))
        rows, masks, effect, salience, effective = map(np.concatenate, zip(*found, strict=True))
        everything, halfway = as_cutouts(rows, masks), done == len(batches) // 2 > 2
        hopeless = halfway and not _group(everything[effective], effect[effective], salience[effective], LEAST_HALF_WAY)
        if effective.sum() >= ENOUGH or hopeless:
            break
    return everything, effect, salience


def _most_contrasting(candidates: Cutouts, some: np.ndarray) -> np.ndarray:
    """For each image, which of `some` differs most from its background, for its size: a ruler, and not its ticks."""
    if not len(some):
        return some
    x, masks = shrink(candidates.cohort.pixels(candidates.rows[some])), candidates.masks[some].float()
    energy = ((x - inpaint(x, dilate(masks, 1))).square() * masks).sum((1, 2, 3)) / masks.sum((1, 2, 3)).sqrt()
    ranked = some[np.argsort(-energy.cpu().numpy())]
    return ranked[np.unique(candidates.rows[ranked], return_index=True)[1]]


def _without_overlaps(numbers: np.ndarray, masks: np.ndarray, ranked: np.ndarray) -> np.ndarray:
    """Of an image's candidates that touch, the first in `ranked`. The others would carry it along in their rims."""
    kept, near = list[int](), ndimage.maximum_filter(masks, 3, axes=(1, 2))
    for one in ranked:
        if not any(numbers[other] == numbers[one] and (near[other] & masks[one]).any() for other in kept):
            kept.append(one)
    return np.array(kept, int)


def _group(candidates: Cutouts, effects: np.ndarray, salience: np.ndarray, least: int = LEAST_GROUP) -> list[Cutouts]:
    """Groups of one look, the most effective first. Shape is left out, since no two tubes share one."""
    if len(candidates) < least:
        return []
    numbers = hierarchy.fclusterdata(_appearance(candidates), GROUP_DISTANCE, "distance", method="average")
    groups = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
    groups = sorted((group for group in groups if len(group) >= least), key=lambda group: -effects[group].sum())

    def is_anatomy(group: np.ndarray) -> bool:
        ordinary = np.median(salience[group]) < ANATOMY_SALIENCE and effects[group].mean() < ANATOMY_EFFECT
        return ordinary and _fixedness(candidates.masks[group]) > ANATOMY_OVERLAP

    return [_without_strays(candidates[group]) for group in groups if not is_anatomy(group)][:GROUPS_PER_CLASS]


def _without_strays(group: Cutouts) -> Cutouts:
    """Without the masks that have run into something large or of another colour: the segmenter would learn it."""
    areas = group.masks.sum((1, 2, 3)).cpu().numpy()
    group = group[np.flatnonzero(areas <= LARGEST_MEMBER * np.median(areas))]
    x = shrink(group.cohort.pixels(group.rows)).where(group.masks, torch.nan).flatten(2)
    colour = x.nanmedian(2).values.median(0).values
    strays = (x - colour[:, None]).abs().mean(1).nanquantile(0.75, 1)
    return group[np.sort(strays.argsort().cpu().numpy()[: max(round(PURE * len(group)), LEAST_GROUP)])]


def _fixedness(masks: Tensor) -> float:
    """The share of the other masks that come near a mask's pixel, on average."""
    near = dilate(masks.float(), max(masks.shape[2:]) // 20)
    return float(((near.sum(0) - 1) / (len(masks) - 1) * masks).sum() / masks.sum())


def _difference_around(marks: Cutouts, others: np.ndarray) -> float:
    """The most by which the marked images differ from the rows `others` beside a mark, as a share of that on it.

    An object on an image ends at its outline. A piece of a larger change goes on, and pasted alone it makes a blot.
    """
    x, masks = shrink(marks.cohort.pixels(marks.rows)), marks.masks.float()
    difference, step = x - shrink(marks.cohort.pixels(others)).mean(0), max(max(x.shape[2:]) // 32, 1)
    difference = difference - difference.flatten(2).median(2).values[..., None, None]  # the exposure
    beyond = 1 - dilate(masks, step)
    of_class = (difference * beyond).sum(0) / beyond.sum(0).clamp(min=1)  # Each image's own detail averages out.
    outside = (of_class.square().mean(0) * beyond * dilate(masks, 3 * step)).amax((1, 2, 3)).mean()
    inside = (difference.square().mean(1, keepdim=True) * masks).sum() / masks.sum()
    return float((outside / inside).sqrt())


def _appearance(candidates: Cutouts) -> np.ndarray:
    """For each: the direction in colour in which it stands out, and the logarithms of how far, and of its length."""
    x, mask = shrink(candidates.cohort.pixels(candidates.rows)), candidates.masks.float()
    area = mask.sum((2, 3))
    contrast = ((x - inpaint(x, dilate(mask, 1))) * mask).sum((2, 3)) / area
    strength = contrast.square().mean(1, keepdim=True).sqrt() + 1e-3
    length = torch.hypot(mask.amax(2).sum(2), mask.amax(3).sum(2))
    direction = contrast / strength / x.shape[1] ** 0.5
    return torch.cat([1.5 * direction, 0.7 * strength.log2(), 0.6 * length.log2()], 1).cpu().numpy()
