"""Images that a Python caller holds, as one array of the packed shape."""

from typing import Any

import numpy as np
from PIL import Image

from cfx_dist.data.images import fit_image, measure_image, read_picture, without_false_colour
from cfx_dist.data.intensity import completed_ranges
from cfx_dist.data.manifest import SampleFormat
from cfx_dist.errors import UserError


def as_samples(images: Any, fitting: SampleFormat) -> np.ndarray:
    shape = tuple(fitting.shape)
    if isinstance(images, Image.Image):
        raise UserError("images is one PIL image. Put it in a list.")
    if not len(images):
        raise UserError("images is empty. Give at least one.")
    if len(shape) == 1:
        vectors = np.asarray(images, np.float32)
        if vectors.shape[1:] != shape:
            raise UserError(f"This model takes vectors [N, {shape[0]}], and got {list(vectors.shape)}.")
        return vectors
    if isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.shape[1:] == shape:
        return images
    if hasattr(images, "shape"):
        _refuse_channels_first(np.asarray(images), shape)
    pictures = {f"number {n}": image for n, image in enumerate(images) if isinstance(image, Image.Image)}
    ranges = fitting.pixel_ranges
    if ranges is not None:
        pixel_stats = (measure_image(image, name) for name, image in pictures.items())
        ranges = completed_ranges(ranges, filter(None, pixel_stats))
    arrays = (
        read_picture(image, f"number {n}", ranges) if isinstance(image, Image.Image) else _checked(np.asarray(image))
        for n, image in enumerate(images)
    )
    return np.stack([fit_image(array, shape, fitting.fit) for array in arrays])


def _checked(image: np.ndarray) -> np.ndarray:
    # A lone [H, W, C] image would otherwise pass for H images that are C pixels wide.
    plausible = image.shape[1] > 4 if image.ndim == 2 else image.ndim == 3 and image.shape[2] in (1, 3)
    if image.dtype != np.uint8 or not plausible:
        raise UserError(
            f"Each image must be uint8 [H, W] or [H, W, C] with C of 1 or 3, and one is {image.dtype} "
            f"{list(image.shape)}. Put a single image in a list, and scale floats to 0-255."
        )
    return np.atleast_3d(image)


def _refuse_channels_first(images: np.ndarray, shape: tuple[int, ...]) -> None:
    """[3, H, W] is taken for three images only by a model of grey ones, and only if they differ."""
    three = images.ndim == 3 and len(images) == 3 and images.dtype == np.uint8
    if three and (shape[2] == 3 or without_false_colour(images.transpose(1, 2, 0)).shape[2] == 1):
        raise UserError(
            f"images is {list(images.shape)}, which may be one colour image or three grey ones. For one, give "
            "[images.transpose(1, 2, 0)]. For three, give list(images)."
        )
