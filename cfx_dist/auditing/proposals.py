"""Candidate marks: the small, or thin, things that stand out in an image more than they do in other images."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

KERNELS = (1 / 20, 1 / 6)  # of the longer side: the widest stroke that each top-hat keeps
THRESHOLD = 0.45  # of the peak, down to which a mask grows
FAINTEST = 0.04
GAP = 1 / 40  # of the side: across which a mask grows, as between the letters of a word
LARGEST = 0.06  # of the image. A larger mask has run into the anatomy, and is cut to a window.
WINDOW = 1 / 4
PER_IMAGE = 4
SAME = 0.6  # the intersection over union from which two masks are one candidate


def top_hats(images: np.ndarray) -> Iterator[np.ndarray]:
    """Maps [N, H, W] of what is brighter, darker, redder, greener, yellower or bluer in float images [N, C, H, W]."""
    small, large = (max(round(share * max(images.shape[2:])) | 1, 3) for share in KERNELS)
    planes = [(images.mean(1), small), (images.mean(1), large)]
    if images.shape[1] == 3:
        red, green, blue = images.transpose(1, 0, 2, 3)
        planes += [(red - green, large), ((red + green) / 2 - blue, large)]
    for plane, size in planes:
        yield ndimage.white_tophat(plane, (1, size, size))
        yield ndimage.black_tophat(plane, (1, size, size))


def _energy(top_hat: np.ndarray, share: float = KERNELS[0]) -> np.ndarray:
    size = max(round(share * max(top_hat.shape[1:])) | 1, 3)
    return ndimage.uniform_filter(np.square(top_hat), (1, size, size))


def usual_energy(images: np.ndarray) -> list[np.ndarray]:
    """For each top-hat, its mean energy at each place in `images`, plus its mean everywhere."""
    means = (_energy(top_hat, KERNELS[1]).mean(0) for top_hat in top_hats(images))
    return [mean + mean.mean() + 1e-6 for mean in means]


def salience_maps(images: np.ndarray, usual: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """The top-hats, and their energy against the usual one, [N, top-hats, H, W]."""
    maps = list(top_hats(images))
    return maps, np.stack([_energy(top_hat) / energy for top_hat, energy in zip(maps, usual, strict=True)], 1)


def propose(images: np.ndarray, usual: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Each candidate's image number, salience and mask [M, H, W]. `usual` is from images that should lack the marks."""
    maps, salience = salience_maps(images, usual)
    numbers, peaks, masks = list[int](), [], [np.zeros(images.shape[2:], bool)]
    for number, own in enumerate(salience):
        kept: list[np.ndarray] = []
        for kind in np.argsort(-own.max((1, 2))):
            peak = np.unravel_index(own[kind].argmax(), own[kind].shape)
            mask = _grow(maps[kind][number], (int(peak[0]), int(peak[1])))
            if mask.any() and all((mask & other).sum() < SAME * (mask | other).sum() for other in kept):
                kept.append(mask)
                peaks.append(own[:, mask].max())
            if len(kept) == PER_IMAGE:
                break
        numbers, masks = numbers + [number] * len(kept), masks + kept
    return np.array(numbers, int), np.array(peaks), np.stack(masks)[1:]


def _grow(top_hat: np.ndarray, peak: tuple[int, int]) -> np.ndarray:
    def around(share: float) -> tuple[slice, ...]:
        reach = max(round(share * max(top_hat.shape) / 2), 1)
        return tuple(slice(max(centre - reach, 0), centre + reach + 1) for centre in peak)

    near = around(KERNELS[0])
    above = top_hat > max(THRESHOLD * top_hat[near].max(), FAINTEST)
    parts = ndimage.label(ndimage.maximum_filter(above, 1 + max(round(GAP * max(top_hat.shape)), 1)))[0]
    mask = above & (parts == parts[near].flat[top_hat[near].argmax()])
    if mask.mean() > LARGEST:
        window = np.zeros_like(mask)
        window[around(WINDOW)] = True
        mask &= window
    return mask
