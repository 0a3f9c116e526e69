"""From stored values of more than 8 bits to grey levels, by one range for a whole data set."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median_high, median_low
from typing import Literal

import numpy as np

from cfx_dist.data.manifest import PixelRanges, Span
from cfx_dist.errors import UserError

BIT_DEPTHS = (8, 10, 12, 14, 16)
USUAL_RANGES = [(0, 1), (-1, 1), *((0, 2**depth - 1) for depth in BIT_DEPTHS)]
OUTLIERS = 0.01  # of an image's pixels, at each end: markers and faulty detector elements
OVERSHOOT = 0.15  # of a range: what resampling and sharpening add at edges
PIXELS_MEASURED = 1 << 18
RANGE_OPTION = "--pixel-range BLACK,WHITE"

NumberType = Literal["integer", "floating"]


@dataclass(frozen=True)
class PixelStats:
    """One image's least and greatest values, and between them, the same without its outliers."""

    name: str
    type: NumberType
    least: float
    low: float
    high: float
    greatest: float


@dataclass(frozen=True)
class RawImage:
    """Stored values [H, W] or [H, W, C], which need a range to become a picture."""

    values: np.ndarray
    type: NumberType
    inverted: bool = False
    declared: Span | None = None  # the range that the file itself states
    padding: np.ndarray | None = None  # bool [H, W]: no part of the picture

    @staticmethod
    def of(values: np.ndarray, inverted: bool = False) -> RawImage:
        return RawImage(values, "floating" if values.dtype.kind == "f" else "integer", inverted)

    def stats(self, name: str) -> PixelStats:
        values = self.values if self.padding is None or self.padding.all() else self.values[~self.padding]
        least, greatest = _finite_ends(values)
        some = values.ravel()[:: values.size // PIXELS_MEASURED | 1].astype(np.float64)
        low, high = np.quantile(some, [OUTLIERS, 1 - OUTLIERS], method="nearest").tolist()
        return PixelStats(name, self.type, least, low, high, greatest)

    def grey_levels(self, name: str, ranges: PixelRanges | None) -> np.ndarray:
        """Without `ranges`, the image's own extremes choose one, as they did for data of format 1."""
        if ranges is None:
            span = own_range(self.values)
        elif self.declared and not ranges.given:
            span = self.declared
        else:
            span = getattr(ranges, self.type)
            if not span or not _holds(span, *_finite_ends(self.values), 0):
                span = _checked(self.stats(name), ranges)
        grey = to_8_bits(self.values, span)
        grey = 255 - grey if self.inverted else grey
        if self.padding is not None:
            grey[self.padding] = 0
        return grey


def _finite_ends(values: np.ndarray) -> Span:
    ends = float(values.min()), float(values.max())
    if not np.isfinite(ends).all():
        raise ValueError("some pixels are not finite numbers")
    return ends


def _checked(stats: PixelStats, ranges: PixelRanges) -> Span:
    span: Span | None = getattr(ranges, stats.type)
    if span is None or not (ranges.given or _holds(span, stats.low, stats.high, OVERSHOOT * (span[1] - span[0]))):
        raise _other_scale(stats, span)
    return span


def _other_scale(stats: PixelStats, span: Span | None) -> UserError:
    others = f"in this data {span[0]:g} is black and {span[1]:g} is white" if span else "the others have 8 bits"
    return UserError(
        f"The image {stats.name} holds values from {stats.low:g} to {stats.high:g}, and {others}. "
        f"Save it at that scale, or name another with {RANGE_OPTION}."
    )


def _holds(span: Sequence[float], low: float, high: float, margin: float) -> bool:
    return span[0] - margin <= low and high <= span[1] + margin


def choose_ranges(pixel_stats: Iterable[PixelStats], given: Sequence[float] = ()) -> PixelRanges:
    """The ranges for data of which `pixel_stats` are a sample, unless the user has `given` one."""
    if given:
        return PixelRanges(integer=(given[0], given[1]), floating=(given[0], given[1]), given=True)
    by_type: dict[str, list[PixelStats]] = {}
    for stats in sorted(pixel_stats, key=lambda stats: stats.name):
        by_type.setdefault(stats.type, []).append(stats)
    return PixelRanges.model_validate({kind: _choose_range(each) for kind, each in by_type.items()})


def completed_ranges(own: PixelRanges, pixel_stats: Iterable[PixelStats]) -> PixelRanges:
    """A model's `own` ranges. Where its data had no images of a type, new ones choose a range as in packing."""
    measured = list(pixel_stats)
    for kind in () if own.given else ("integer", "floating"):
        if (span := getattr(own, kind)) and (dark := _too_dark([e for e in measured if e.type == kind], span)):
            raise _other_scale(dark, span)
    found = choose_ranges(stats for stats in measured if getattr(own, stats.type) is None)
    return PixelRanges(integer=own.integer or found.integer, floating=own.floating or found.floating, given=own.given)


def _choose_range(pixel_stats: list[PixelStats]) -> Span:
    """The smallest usual range that holds the bulk of every image, and the extremes of most."""
    low, high = min(e.low for e in pixel_stats), max(e.high for e in pixel_stats)
    least, greatest = median_high(e.least for e in pixel_stats), median_low(e.greatest for e in pixel_stats)
    span = min(low, least, 0), max(high, greatest)
    width, slack = span[1] - span[0], OVERSHOOT if pixel_stats[0].type == "floating" else 0.02
    for usual in USUAL_RANGES:
        filled = usual == (0, 1) or 8 * width >= usual[1] - usual[0]
        if filled and _holds(usual, low, high, slack * width) and _holds(usual, least, greatest, OVERSHOOT * width):
            span = usual
            break
    if darkest := _too_dark(pixel_stats, span):
        brightest = max(pixel_stats, key=lambda stats: stats.greatest)
        raise UserError(
            f"The images do not seem to share one scale: most of {darkest.name} is below {darkest.high:g}, and "
            f"{brightest.name} reaches {brightest.greatest:g}. Save them at one scale, or name it with {RANGE_OPTION}."
        )
    return span


def _too_dark(pixel_stats: list[PixelStats], span: Span) -> PixelStats | None:
    """One that was saved at another scale: if many would be nearly black, or one is of 0 to 1 among wider ones."""
    dark = [e for e in pixel_stats if e.low < e.high <= span[0] + (span[1] - span[0]) / 15]
    unit = [e for e in dark if e.type == "floating" and e.high <= 1 + OVERSHOOT and span[1] >= 255]
    return (unit or dark)[0] if span[1] > 1 and dark and (unit or 5 * len(dark) >= len(pixel_stats)) else None


def describe_ranges(ranges: PixelRanges) -> list[str]:
    spans = {"more than 8 bits": ranges.integer, "floats": ranges.floating}
    found = {kind: span for kind, span in spans.items() if span and not ranges.given}
    return [
        f"In images of {kind}, {s[0]:g} is black and {s[1]:g} is white (--pixel-range)." for kind, s in found.items()
    ]


def own_range(values: np.ndarray) -> Span:
    """0 to 1 for such floats, and otherwise the smallest usual bit depth that holds every value."""
    low, high = _finite_ends(values)
    whites = [1] * (values.dtype.kind in "fb") + [2**depth - 1 for depth in BIT_DEPTHS]
    white = next((white for white in whites if high <= white * 1.001), None)
    return (low, high) if low < 0 or white is None else (0, white)


def to_8_bits(values: np.ndarray, span: Span) -> np.ndarray:
    """Map `span`, the values of black and of white, to 0 and 255."""
    black, white = span

    def scaled(some: np.ndarray) -> np.ndarray:
        return ((some.astype(np.float32) - black) * (255 / ((white - black) or 1))).clip(0, 255).round().astype("u1")

    return for_each_value(scaled, values)


def for_each_value(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """`function(values)`. Up to 16 bits it is a look-up, which spares a large image its float copies."""
    if values.dtype.kind not in "iu" or values.itemsize > 2 or values.size < 1 << 16:
        return function(values)
    return function(np.arange(256**values.itemsize).astype(values.dtype.newbyteorder("=")))[values]
