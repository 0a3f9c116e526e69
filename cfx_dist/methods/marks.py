"""The first stage of a counterfactual: it erases and pastes the marks that an audit found. Nothing here is trained."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfx_dist.data.transforms import dilate, inpaint
from cfx_dist.methods.targets import TargetSampler, gather
from cfx_dist.nets.segmenter import Segmenter, enlarge, holes

PLACES = 8
TIE_BREAK = 1e-3  # between places on a flat background, where rounding would otherwise choose
LEAST_EFFECT = 1e-3
DECISIVE_SLOPE = -0.5


class Marked(NamedTuple):
    """What is left for the residual. It reads `clean`, and its edit is added to `canvas`."""

    canvas: Tensor  # the images, with marks erased and pasted as asked
    editable: Tensor  # [N, 1, H, W]: 0 on the marks that the classifier ignores, and 1 elsewhere
    clean: Tensor  # the images without any mark
    clean_t0: Tensor  # the expected log-odds of `clean`
    clean_t1: Tensor  # those that `clean` must reach for `canvas` to meet the target
    amount: Tensor  # [N], from 0 to 1: how much of the marks was erased and pasted


class MarkEditor(nn.Module):
    """M marks, for images of C channels and a classifier of K outputs."""

    stamps: Tensor  # [M, 1 + C, H, W]: the opacity and the paint of each, in the top left corner
    places: Tensor  # [M, PLACES, 2]: the rows and columns by which a stamp may be moved
    centres: Tensor  # [M, PLACES]: the cell of `surroundings`, in reading order, where its middle then lies
    backgrounds: Tensor  # [M, C]: the colour on which it usually lies
    least_areas: Tensor  # [M]: of a mask that is the mark, and not a stray piece of something else
    towards: Tensor  # [M, K]: 1 or -1 for the output that it raises or lowers. All 0 if the classifier ignores it
    pasting: Tensor  # [M, 2, K]: the change of log-odds `t` is about `slope * t + offset`
    erasing: Tensor

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        marks, layers = state["stamps"].shape[:2]
        self.segmenter = Segmenter(layers - 1, marks)
        for name in ("stamps", "places", "centres", "backgrounds", "least_areas", "towards", "pasting", "erasing"):
            self.register_buffer(name, state[name].clone())
        self.load_state_dict(state)
        self.requires_grad_(False)

    def find(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which marks each image has [N, M], the segmenter's masks, and the images without any mark."""
        masks = self.segmenter(x)
        present = (masks.sum((2, 3)) - self.least_areas).clamp(0, 1)
        return present, masks, inpaint(x, holes(masks.amax(1, keepdim=True), x))

    def forward(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor, targets: TargetSampler) -> Marked:
        present, masks, clean = self.find(x)
        asked = ((t1 - t0)[:, None] * self.towards).sum(2)
        # If a mark decides alone and the classifier predicts another class, what was found is not that mark.
        decisive = (self.pasting[:, 0] * self.towards.abs()).sum(1) < DECISIVE_SLOPE
        mistaken = decisive & ((t0[:, None] * self.towards).sum(2) < 0)
        erased, pasted = (asked < 0).float(), (1 - present * ~mistaken) * (asked > 0)
        if targets.softmax:  # Several classes may rise, and only the one that gains most is to get its marks.
            leader = targets.chosen((t1.sigmoid() - t0.sigmoid()).argmax(1))
            pasted = pasted * (leader[:, None] * self.towards).sum(2)
        effect = _effect(self.erasing, present * erased, t0) + _effect(self.pasting, pasted, t0)

        # A target short of the marks' effect gets them in part, and a flip gets them whole.
        way, flip = (gather(t - t0, output) for t in (t1, targets.flip(t0, output)[0]))
        reach = torch.minimum(gather(effect, output) * way.sign(), flip.abs()).clamp(min=LEAST_EFFECT)
        amount = (way.abs() / reach).clamp(max=1)[:, None]
        canvas = x + holes((masks * (amount * erased)[:, :, None, None]).amax(1, keepdim=True), x) * (clean - x)
        for mark in range(len(self.stamps)):
            stamp = self.stamp_for(clean, mark) * (amount * pasted)[:, mark, None, None, None]
            canvas = stamped(canvas, stamp)

        left = t1 - t0 - amount * effect
        t_clean = t0 + _effect(self.erasing, present, t0)
        ignored = (masks * (present * (1 - self.towards.abs().amax(1)))[:, :, None, None]).amax(1, keepdim=True)
        editable = enlarge(dilate(1 - dilate(ignored, 1), 1), x)  # a closing, which fills a ruler's ticks
        return Marked(canvas, editable, clean, t_clean, t_clean + left * (left * (t1 - t0) > 0), amount[:, 0])

    def stamp_for(self, x: Tensor, mark: int) -> Tensor:
        """At the place whose colour is nearest to the mark's usual background: on the leaf, and not beside it."""
        colours = surroundings(x).flatten(2)[:, :, self.centres[mark]]
        distance = (colours - self.backgrounds[mark, :, None]).abs().mean(1)
        place = (distance + TIE_BREAK * torch.arange(PLACES, device=x.device)).argmin(1)
        return shifted(self.stamps[mark], self.places[mark][place])


def _effect(lines: Tensor, marks: Tensor, t: Tensor) -> Tensor:
    """`marks` [N, M] says how far each takes part."""
    return (marks[:, :, None] * (lines[:, 0] * t[:, None] + lines[:, 1])).sum(1)


def surroundings(x: Tensor) -> Tensor:
    """The mean colour in each cell of a coarse grid."""
    return F.avg_pool2d(x, cell_size(x), ceil_mode=True)


def cell_size(x: Tensor) -> int:
    return max(max(x.shape[2:]) // 12, 1)


def shifted(layers: Tensor, shifts: Tensor) -> Tensor:
    """`layers` [L, H, W], rolled down and right by each of `shifts` [N, 2], as [N, L, H, W]."""
    rows, columns = (
        (torch.arange(side, device=shifts.device) + side - shifts[:, axis, None]) % side
        for axis, side in enumerate(layers.shape[1:])
    )
    moved = F.embedding(rows, layers.transpose(0, 1).flatten(1)).unflatten(2, (-1, layers.shape[2])).transpose(1, 2)
    return moved.gather(3, columns[:, None, None].expand_as(moved))


def stamped(x: Tensor, stamp: Tensor) -> Tensor:
    return (x * (1 - stamp[:, :1]) + stamp[:, 1:]).clamp(0, 1)
