"""Marks as masks: cut out of real images, and found in any image by a small network that learns from those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfx_dist import console
from cfx_dist.auditing.cohorts import Cohort, Contrast, Predictor
from cfx_dist.auditing.interventions import Ink, cut_out
from cfx_dist.data.transforms import dilate, inpaint
from cfx_dist.methods.marks import stamped
from cfx_dist.nets.segmenter import Segmenter, enlarge, holes, shrink, shrink_factor

STEPS, STEPS_PER_GROUP, CROPS, LEARNING_RATE = 250, 50, 24, 8e-3
PLACES = 4096
CROP = 0.4  # of the longer side
PASTED_COPIES, HOSTS = 2, 128
UNKNOWN_WEIGHT = 0.1  # of the rest of a marked image


@dataclass(frozen=True)
class Cutouts:
    """Marks in the images `rows` of a cohort."""

    cohort: Cohort
    rows: np.ndarray
    masks: Tensor  # bool [N, 1, h, w], of the shrunk images
    ink: Ink | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, some: np.ndarray) -> Cutouts:
        return replace(self, rows=self.rows[some], masks=self.masks[some])

    def layers(self) -> Tensor:
        """The opacity and the paint of each, [N, 1 + C, H, W]."""
        x = self.cohort.pixels(self.rows)
        return cut_out(x, enlarge(self.masks, x), shrink_factor(x.shape[2:]), self.ink)

    def backgrounds(self) -> Tensor:
        x = self.cohort.pixels(self.rows)
        return inpaint(x, holes(self.masks, x))

    def pasted_on(self, x: Tensor) -> Tensor:
        return stamped(x, self.layers())

    def effects(self, hosts: np.ndarray, contrast: Contrast, predict: Predictor) -> np.ndarray:
        """How far each moves its host, as a share of the way between the classes' median log-odds."""
        cohort, margin = self.cohort, contrast.margin(self.cohort.log_odds)
        own, others = contrast.members(cohort.log_odds), contrast.others(cohort.log_odds)
        pasted = predict.of_each(lambda some: self[some].pasted_on(cohort.pixels(hosts[some])), len(hosts))
        return (contrast.margin(pasted) - margin[hosts]) / (np.median(margin[own]) - np.median(margin[others]))

    def with_ink(self) -> Cutouts:
        """Fitted by least squares: the more transparent a mark is, the more it follows its background."""
        x, mask = shrink(self.cohort.pixels(self.rows)), self.masks.float()
        own, behind = ((images * mask).sum((2, 3)) / mask.sum((2, 3)) for images in (x, inpaint(x, dilate(mask, 1))))
        slope = ((own - own.mean(0)) * (behind - behind.mean(0))).mean() / (behind.var(0).mean() + 1e-6)
        opacity = float((1 - slope).clamp(0.01, 1))
        colour = behind.mean(0) + (own - behind).mean(0) / opacity
        return replace(self, ink=Ink(opacity, colour.clamp(0, 1).view(1, -1, 1, 1)))


class MarkGroup(NamedTuple):
    """What a channel of the segmenter learns."""

    contrast: Contrast
    marks: Cutouts
    support: int  # the candidates of the screening that it stems from
    hard_negatives: Cutouts | None = None


def train_segmenter(groups: Sequence[MarkGroup], rng: np.random.Generator) -> Segmenter:
    """A third of the crops show marks where they lay, a third show them pasted on other classes, and a third none."""
    examples = [kind for group in groups for kind in _examples(group, rng)]
    device, (channels, *sides) = examples[0][0].device, examples[0][0].shape[1:]
    size = [min(math.ceil(CROP * max(sides) / 8) * 8, side) for side in sides]
    torch.default_generator.manual_seed(int(rng.integers(2**31)))
    segmenter = Segmenter(channels, len(groups)).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(segmenter.parameters(), LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    steps = STEPS + STEPS_PER_GROUP * len(groups)
    for step in range(steps):
        kinds = (step * CROPS + np.arange(CROPS)) % len(examples)
        x, truth = (
            torch.stack(crops) for crops in zip(*(_crop(*examples[kind], size, rng) for kind in kinds), strict=True)
        )
        with torch.enable_grad():
            logits = segmenter.network(x.contiguous(memory_format=torch.channels_last))[np.arange(CROPS), kinds // 3]
            losses = F.binary_cross_entropy_with_logits(logits, truth[:, 0].nan_to_num(), reduction="none")
            (losses * torch.where(truth[:, 0].isnan(), UNKNOWN_WEIGHT, 1)).mean().backward()
        nn.utils.clip_grad_norm_(segmenter.parameters(), 1.0)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(1, (step + 1) / 10, 3 * (1 - step / steps))
        optimiser.step()
        optimiser.zero_grad()
        console.progress("Learning to find them", step + 1, steps)
    return segmenter.eval().requires_grad_(False)


def _examples(group: MarkGroup, rng: np.random.Generator) -> list[tuple[Tensor, Tensor, np.ndarray]]:
    """For each kind of crop: shrunk images, their masks (NaN where unknown), and the places worth showing."""
    contrast, marks, _, negatives = group
    cohort, mask, hosts = marks.cohort, marks.masks.float(), contrast.others(marks.cohort.log_odds)
    copies: np.ndarray = np.tile(np.arange(len(marks)), PASTED_COPIES)
    opaque = marks.with_ink()
    pasted = torch.cat(
        [
            shrink(opaque[some].pasted_on(cohort.pixels(rng.choice(hosts, len(some)))))
            for some in np.split(copies, PASTED_COPIES)
        ]
    )
    plain = shrink(cohort.pixels(hosts[:HOSTS]))
    # A long mark may go on beyond its mask, and an image may hold several.
    in_place = shrink(cohort.pixels(marks.rows)), torch.where(mask > 0, mask, torch.nan)
    detail = (plain - F.avg_pool2d(plain, 5, 1, 2, count_include_pad=False)).square().sum(1, keepdim=True)
    if negatives is not None:
        negatives = negatives[np.arange(HOSTS) % len(negatives)].with_ink()
        plain = torch.cat([plain, shrink(negatives.pasted_on(cohort.pixels(rng.choice(hosts, HOSTS))))])
        detail = torch.cat([detail, negatives.masks.float()])
    kinds = [(*in_place, mask), (pasted, mask[copies], mask[copies]), (plain, torch.zeros_like(detail), detail + 1e-6)]
    return [(x, truth, _draw_places(weights, rng)) for x, truth, weights in kinds]


def _draw_places(weights: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Rows of an image's number, and a row and a column in it that are drawn by `weights` [N, 1, h, w]."""
    share = (weights / weights.sum((2, 3), keepdim=True)).double().flatten().cpu().numpy()
    return np.column_stack(np.unravel_index(rng.choice(len(share), PLACES, p=share / share.sum()), weights[:, 0].shape))


def _crop(
    x: Tensor, truth: Tensor, places: np.ndarray, size: list[int], rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    number, *centre = places[rng.integers(len(places))]
    starts = np.clip(centre - rng.uniform(0.25, 0.75, 2) * size, 0, np.subtract(x.shape[2:], size)).astype(int)
    window = (number, slice(None), *(slice(start, start + side) for start, side in zip(starts, size, strict=True)))
    return x[window], truth[window]
