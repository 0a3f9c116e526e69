"""The one way that an image file becomes pixels, for `cfx pack` and `cfx explain` alike."""

import io
import posixpath
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageOps, UnidentifiedImageError

from cfx_dist.data.manifest import Fit
from cfx_dist.errors import UserError
from cfx_dist.storage import Location

MAX_PIXELS = 80_000_000
DICOM_SUFFIXES = (".dcm", ".dicom")
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", *DICOM_SUFFIXES)
FIRST_DICOM_GROUPS = (b"\x02\x00", b"\x08\x00")  # how a file without the preamble starts
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
GREY_TOLERANCE = 3  # lossy codecs move the channels of a grey picture this far apart
BIT_DEPTHS = (8, 10, 12, 14, 16)
JPEG_QUALITY = 95
OTHER_BYTE_ORDER = {f"{mode};16{a}": f"{mode};16{b}" for mode in ("RGB", "RGBA") for a, b in ("BL", "LB", "NB")}


def load_image(data: bytes, name: str, shape: Sequence[int], fit: Fit) -> np.ndarray:
    """An image file as uint8 pixels of `shape` [H, W, C]."""
    return fit_image(read_image(data, name, shrink_towards=max(shape[:2])), shape, fit)


def read_image(data: bytes, name: str, *, shrink_towards: int | None = None) -> np.ndarray:
    """An image file as upright uint8 [H, W, C], where C is 1 unless the picture has colour.

    With `shrink_towards`, a large JPEG is decoded at a fraction of its size that leaves twice as many pixels a side.
    """
    try:
        if _has_dicom_mark(data) or (name.lower().endswith(DICOM_SUFFIXES) and data[:2] in FIRST_DICOM_GROUPS):
            from cfx_dist.data.dicom import read_dicom

            return without_false_colour(read_dicom(data, name))
        return without_false_colour(_decode(data, name, shrink_towards))
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError:
        cause = "it is not a JPEG, PNG, TIFF, BMP, WebP or DICOM file" if data else "the file is empty"
    except Exception as error:  # Decoders raise errors of every kind on damaged files.
        cause = " ".join(str(error).split()).rstrip(".")[:200] or type(error).__name__
    raise UserError(f"Cannot read the image {name}: {cause}. Replace or remove it.")


def _decode(data: bytes, name: str, shrink_towards: int | None) -> np.ndarray:
    image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
    check_size(name, image.height, image.width, 1 if image.format in ("JPEG", "MPO") else _pages(image))
    if shrink_towards:
        image.draft(None, (2 * shrink_towards, 2 * shrink_towards))
    low_bytes = _low_bytes(data) if image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA") else None
    zero_is_white = image.format == "TIFF" and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0
    ImageOps.exif_transpose(image, in_place=True)
    if low_bytes is not None:
        pixels = np.asarray(image).astype(np.uint16) << 8 | low_bytes
        image = Image.fromarray(np.dstack([to_8_bits(pixels[..., :3]), np.asarray(image)[..., 3:]]))
    if image.mode.startswith(("I", "F")):
        grey = to_8_bits(np.asarray(image))
        return 255 - grey if zero_is_white else grey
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


def _low_bytes(data: bytes) -> np.ndarray | None:
    """The bytes that Pillow discards from 16-bit colour, which hold most of any 12-bit data.

    Decoding with the byte order reversed makes it keep those instead.
    """
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    for number, tile in enumerate(image.tile):
        layout, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
        if layout not in OTHER_BYTE_ORDER:
            return None
        image.tile[number] = tile._replace(args=(OTHER_BYTE_ORDER[layout], *rest) if rest else OTHER_BYTE_ORDER[layout])
    return np.asarray(ImageOps.exif_transpose(image))


def check_size(name: str, height: int, width: int, frames: int) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(name)
    if frames > 1:
        raise UserError(f"The image {name} holds {frames} frames. Save the one that you mean as a file of its own.")


def _too_large(name: str) -> UserError:
    return UserError(f"The image {name} has more than the limit of {MAX_PIXELS:,} pixels. Save a smaller copy.")


def _has_dicom_mark(data: bytes) -> bool:
    return data[128:132] == b"DICM"


def value_range(values: np.ndarray) -> tuple[float, float]:
    """The values of black and white: 0 to 1 for such floats, else the smallest usual bit depth that holds them all."""
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("some pixels are not finite numbers")
    whites = [1] * (values.dtype.kind in "fb") + [2**depth - 1 for depth in BIT_DEPTHS]
    white = next((white for white in whites if high <= white * 1.001), None)
    return (low, high) if low < 0 or white is None else (0, white)


def to_8_bits(values: np.ndarray, span: tuple[float, float] | None = None) -> np.ndarray:
    """Map `span`, the values of black and of white, to 0 and 255."""
    black, white = span or value_range(values)
    scaled = (values.astype(np.float32) - black) * (255 / ((white - black) or 1))
    return scaled.clip(0, 255).round().astype(np.uint8)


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


def is_stray(name: str) -> bool:
    """Whether a relative name is hidden, or lies in a folder that an operating system or a file server left."""
    return any(mark in f"/{name}" for mark in ("/.", "/__MACOSX/", "/@eaDir/"))


def is_image(folder: Location, name: str) -> bool:
    """Whether a file is an image: by its extension or, since scanners often write none, by DICOM's mark."""
    if is_stray(name):
        return False
    if name.lower().endswith(SUFFIXES):
        return True
    if posixpath.splitext(name)[1].strip(".0123456789") or name.upper().endswith("DICOMDIR"):
        return False
    with (folder / name).open() as stream:
        return _has_dicom_mark(stream.read(132))


def list_images(folder: Location) -> list[str]:
    """The sorted relative names of the images below a folder."""
    return [name for name in folder.files() if is_image(folder, name)]
