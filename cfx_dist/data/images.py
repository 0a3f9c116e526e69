"""The one way that an image file becomes pixels, for `cfx pack` and `cfx explain` alike."""

import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageOps, UnidentifiedImageError

from cfx_dist.data.intensity import PixelStats, RawImage
from cfx_dist.data.manifest import Fit, PixelRanges
from cfx_dist.errors import UserError

MAX_PIXELS = 80_000_000
PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp"),
    *(".gif", ".jp2", ".j2k", ".pgm", ".ppm"),
)
SUFFIXES = (*PICTURE_SUFFIXES, ".dcm", ".dicom", ".ima")
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")
FORMAT_NAMES = "JPEG, PNG, TIFF, BMP, WebP, GIF, JPEG 2000, PGM or DICOM"
HEAD_BYTES = 132
GREY_TOLERANCE = 3  # lossy codecs move the channels of a grey picture this far apart
JPEG_QUALITY = 95
OTHER_BYTE_ORDER = {f"{mode};16{a}": f"{mode};16{b}" for mode in ("RGB", "RGBA") for a, b in ("BL", "LB", "NB")}
Source = bytes | Image.Image
"""An image file's bytes, or an image that Pillow has opened, which is left as it is."""


def read_image(source: Source, name: str, ranges: PixelRanges | None, shrink_towards: int | None = None) -> np.ndarray:
    """An image as upright uint8 [H, W, C], where C is 1 unless the picture has colour.

    With `shrink_towards`, a large JPEG is decoded at a fraction of its size that leaves twice as many pixels a side.
    """
    with _naming(name):
        pixels = _decode(source, name, shrink_towards, per_image=ranges is None)
        return without_false_colour(pixels.grey_levels(name, ranges) if isinstance(pixels, RawImage) else pixels)


def measure_image(source: Source, name: str) -> PixelStats | None:
    """Those of an image whose values need a range. Others are not decoded, and damage is left to `read_image`."""
    with suppress(UserError), _naming(name):
        if _needs_range(source) and isinstance(found := _decode(source, name, None, per_image=False), RawImage):
            return found.stats(name)
    return None


def is_dicom(head: bytes) -> bool:
    """By its mark or, in a file without the preamble, by a first element of group 2 or 8 with a short value."""
    if len(head) < 8 or head[128:132] == b"DICM":
        return len(head) >= 8
    group, element, length = struct.unpack_from("<HHI", head)
    return group in (2, 8) and element <= 0x20 and (0 < length <= 64 or (head[4:6].isalpha() and head[4:6].isupper()))


def has_picture_mark(head: bytes) -> bool:
    return head.startswith((b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*", b"GIF8")) or head[8:12] == b"WEBP"


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
        return
    except UserError, MemoryError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError:
        cause = f"it is not a {FORMAT_NAMES} file"
    except Exception as error:  # Decoders raise errors of every kind on damaged files.
        cause = " ".join(str(error).split()).rstrip(".")[:200] or type(error).__name__
    raise UserError(f"Cannot read the image {name}: {cause}. Replace or remove it.")


def _open(data: bytes) -> Image.Image:
    if not data:
        raise ValueError("the file is empty")
    return Image.open(io.BytesIO(data), formats=FORMATS)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _needs_range(data: Source) -> bool:
    if isinstance(data, Image.Image):
        return _is_deep(data) or _has_deep_colour(data)
    if is_dicom(data):
        from cfx_dist.data.dicom import needs_range

        return needs_range(data)
    return not data.startswith(b"\xff\xd8") and _needs_range(_open(data))


def _decode(data: Source, name: str, shrink_towards: int | None, per_image: bool) -> np.ndarray | RawImage:
    if isinstance(data, Image.Image):
        if not _has_deep_colour(data):
            return _pixels(data, None, in_place=False)
        data.fp.seek(0)  # type: ignore[attr-defined]
        data = bytes(data.fp.read())  # type: ignore[attr-defined]
    if is_dicom(data):
        from cfx_dist.data.dicom import read_dicom

        return read_dicom(data, partial(_check_size, name), per_image)
    image = _open(data)
    _check_size(name, image.height, image.width, 1 if image.format in ("JPEG", "MPO") else _pages(image))
    if shrink_towards:
        image.draft(None, (2 * shrink_towards, 2 * shrink_towards))
    return _pixels(image, _low_bytes(data) if _has_deep_colour(image) else None, in_place=True)


def _pixels(image: Image.Image, low_bytes: np.ndarray | None, in_place: bool) -> np.ndarray | RawImage:
    zero_is_white = image.format == "TIFF" and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0
    image = ImageOps.exif_transpose(image, in_place=in_place) or image  # type: ignore[call-overload]
    if low_bytes is not None:
        high_bytes = np.asarray(image)
        colour = (high_bytes.astype(np.uint16) << 8 | low_bytes)[..., :3]
        return RawImage.of((colour * (high_bytes[..., 3:] / 255)).astype(np.uint16) if image.mode == "RGBA" else colour)
    if _is_deep(image):
        return RawImage.of(np.asarray(image), inverted=zero_is_white)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def _pages(image: Image.Image) -> int:
    """How many pictures the file holds, not counting a smaller preview."""
    count, size = getattr(image, "n_frames", 1), image.size
    if count == 1:
        return 1
    image.seek(1)
    preview = image.width < size[0]
    image.seek(0)
    return count - preview


def _layout(tile: Any) -> tuple[Any, ...]:
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _has_deep_colour(image: Any) -> bool:
    return image.format in ("PNG", "TIFF") and any(_layout(tile)[0] in OTHER_BYTE_ORDER for tile in image.tile[:1])


def _low_bytes(data: bytes) -> np.ndarray:
    """The bytes that Pillow discards from 16-bit colour, which hold most of any 12-bit data.

    Decoding with the byte order reversed makes it keep those instead.
    """
    image: Any = _open(data)
    for number, tile in enumerate(image.tile):
        layout, *rest = _layout(tile)
        image.tile[number] = tile._replace(args=(OTHER_BYTE_ORDER[layout], *rest) if rest else OTHER_BYTE_ORDER[layout])
    return np.asarray(ImageOps.exif_transpose(image))


def _check_size(name: str, height: int, width: int, frames: int) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(name)
    if frames > 1:
        raise UserError(f"The image {name} holds {frames} frames. Save the one that you mean as a file of its own.")


def _too_large(name: str) -> UserError:
    return UserError(f"The image {name} has more than the limit of {MAX_PIXELS:,} pixels. Save a smaller copy.")


def without_false_colour(pixels: np.ndarray) -> np.ndarray:
    """uint8 [H, W] or [H, W, C] as [H, W, C], with one channel if its three are alike."""
    if pixels.ndim == 2 or pixels.shape[2] == 1:
        return pixels.reshape(*pixels.shape[:2], 1)
    red, green, blue = Image.fromarray(pixels).split()
    if any(np.asarray(ImageChops.difference(green, other)).max() > GREY_TOLERANCE for other in (red, blue)):
        return pixels
    return np.asarray(green)[..., None]


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _windows(original: Sequence[int], packed: Sequence[int], fit: Fit) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The part of the original that is kept, and the part of the packed image that shows it."""

    def centred(inner: Sequence[int], outer: Sequence[int]) -> tuple[slice, ...]:
        scale = min(outer[0] / inner[0], outer[1] / inner[1])
        sides = [max(1, round(side * scale)) for side in inner[:2]]
        return tuple(slice((room - side) // 2, (room + side) // 2) for side, room in zip(sides, outer, strict=False))

    whole = (slice(None), slice(None))
    return centred(packed, original) if fit == "crop" else whole, centred(original, packed) if fit == "pad" else whole


def fit_image(pixels: np.ndarray, shape: Sequence[int], fit: Fit) -> np.ndarray:
    """uint8 [H0, W0, 1 or 3] brought to `shape` [H, W, C]."""
    if pixels.shape == tuple(shape):
        return pixels
    kept, shown = _windows(pixels.shape, shape, fit)
    fitted = np.zeros(shape, np.uint8)
    height, width = fitted[shown].shape[:2]
    image = _picture(pixels[kept]).resize((width, height), Image.Resampling.BICUBIC)
    fitted[shown] = np.atleast_3d(np.asarray(image.convert("L") if shape[2] < pixels.shape[2] else image))
    return fitted


def unfit_edit(edit: np.ndarray, original_hw: Sequence[int], fit: Fit) -> np.ndarray:
    """An edit to a fitted image, float32 [H, W, C], laid over the original: [H0, W0, C], zero where it was cropped."""
    kept, shown = _windows(original_hw, edit.shape, fit)
    full = np.zeros((*original_hw[:2], edit.shape[2]), np.float32)
    height, width = full[kept].shape[:2]
    for channel in range(edit.shape[2]):
        plane = Image.fromarray(edit[shown][..., channel].astype(np.float32))
        full[kept][..., channel] = np.asarray(plane.resize((width, height), Image.Resampling.BICUBIC))
    return full


def encode_image(pixels: np.ndarray, extension: str) -> bytes:
    """uint8 [H, W, C] as a `png` or baseline `jpg` file, or any array as an `npy` file."""
    stream = io.BytesIO()
    if extension == "npy":
        np.save(stream, pixels, allow_pickle=False)
    elif extension == "jpg":
        _picture(pixels).save(stream, "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4")
    else:
        _picture(pixels).save(stream, "PNG", compress_level=3)
    return stream.getvalue()


def read_mask(data: bytes, name: str) -> np.ndarray:
    """bool [H, W]: what is not black, whether it is saved as 1 or as 255, and less what a lossy codec added."""
    values = read_image(data, name, None).max(2)
    return values > (values.max() // 2 if data.startswith(b"\xff\xd8") else 0)


def fit_mask(mask: np.ndarray, shape: Sequence[int], fit: Fit) -> np.ndarray:
    return fit_image(mask[..., None] * np.uint8(255), (*shape[:2], 1), fit)[..., 0] > 127
