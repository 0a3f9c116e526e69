"""One picture, saved in every form that users bring, reads as the same pixels."""

import io
import struct
import zlib
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pack_support import contents, dicom, packed, put, saved
from PIL import Image

from cfx_dist.data import images
from cfx_dist.data.images import encode_image, fit_image, measure_image, unfit_edit
from cfx_dist.data.intensity import choose_ranges
from cfx_dist.data.manifest import PixelRanges, SampleFormat
from cfx_dist.errors import UserError
from cfx_dist.inference.api import as_samples
from cfx_dist.inference.inputs import find_inputs
from cfx_dist.packing.sources.phantom import draw
from cfx_dist.storage.location import Location

GREY = draw(np.random.default_rng(0), 96, effusion=True, tag=True).values[:80, :, 0]
RGB = np.dstack([GREY] * 3)
COLOUR = np.dstack([GREY, 255 - GREY, GREY // 2])


def read_image(data, name, side=None):
    """As in a data set of this one image."""
    return images.read_image(data, name, choose_ranges(filter(None, [measure_image(data, name)])), side)


def load_image(data, name, shape, fit):
    return fit_image(read_image(data, name, max(shape[:2])), shape, fit)


def deep(pixels, bits):
    return (pixels * ((2**bits - 1) / 255)).round().astype(np.uint16)


def raw_png(width, height, depth, colour_type, rows=b""):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def deep_colour_png(pixels):
    return raw_png(96, 80, 16, 2, b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return (
        saved(np.rot90(GREY), kind, exif=exif, quality=95) if kind == "JPEG" else saved(np.rot90(GREY), kind, exif=exif)
    )


FORMS = {
    "plain.png": saved(GREY),
    "UPPER CASE v1.2.JPG": saved(GREY, "JPEG", quality=95),
    "progressive.jpeg": saved(GREY, "JPEG", quality=95, progressive=True),
    "cmyk.jpg": saved(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=95),
    "rgb.jpg": saved(RGB, "JPEG", quality=95),
    "turned.jpg": turned("JPEG"),
    "turned.png": turned("PNG"),
    "turned.tif": turned("TIFF"),
    "really-a-png.jpg": saved(GREY),
    "palette.png": saved(Image.fromarray(RGB).quantize(256, Image.Quantize.MEDIANCUT)),
    "alpha.png": saved(Image.fromarray(RGB).convert("RGBA")),
    "grey-alpha.png": saved(Image.fromarray(GREY).convert("LA")),
    "16-bit.png": saved(deep(GREY, 16)),
    "12-in-16.png": saved(deep(GREY, 12)),
    "16-bit-rgb.png": deep_colour_png(deep(RGB, 16)),
    "12-in-16-rgb.png": deep_colour_png(deep(RGB, 12)),
    "lzw.tif": saved(GREY, "TIFF", compression="tiff_lzw"),
    "14-in-16.tiff": saved(deep(GREY, 14), "TIFF"),
    "zero-is-white.tif": saved(deep(255 - GREY, 16), "TIFF", tiffinfo={262: 0}),
    "float.tif": saved(GREY.astype(np.float32) / 255, "TIFF"),
    "plain.gif": saved(GREY, "GIF"),
    "plain.jp2": saved(GREY, "JPEG2000"),
    "plain.pgm": saved(GREY, "PPM"),
    "plain.bmp": saved(RGB, "BMP"),
    "lossy.webp": saved(RGB, "WEBP", quality=95),
    "plain.dcm": dicom(GREY),
    "1.2.840.77": dicom(deep(GREY, 12), bits=16),
    "inverted.dcm": dicom(deep(255 - GREY, 12), "MONOCHROME1", 12),
    "compressed.DCM": dicom(deep(GREY, 12), bits=12, compress=pydicom.uid.RLELossless),
    "windowed.dcm": dicom(
        GREY.astype(np.int16) * 2 - 50,
        bits=16,
        RescaleSlope=2,
        RescaleIntercept=-900,
        WindowCenter=-490,
        WindowWidth=1021,
    ),
    "windowed-inverted.dcm": dicom(
        1255 - GREY.astype(np.uint16), "MONOCHROME1", 12, WindowCenter=[1128, 5], WindowWidth=[256, 9]
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_reads_as_the_same_grey_picture(name):
    pixels = read_image(FORMS[name], name)
    assert pixels.shape == (*GREY.shape, 1) and pixels.dtype == np.uint8
    assert np.abs(pixels[..., 0].astype(int) - GREY).mean() < 1.5
    assert np.array_equal(images.read_image(FORMS[name], name, None), pixels)  # as for a model of format 1


def test_each_form_packs_to_the_pixels_that_explain_would_load(tmp_path):
    strays = {".DS_Store": b"x", "._plain.png": b"x", "__MACOSX/plain.png": b"x", "Thumbs.db": b"x", "README": b"x"}
    forms = {name: data for name, data in FORMS.items() if not name.startswith(("16-bit", "14-in", "zero-is"))}
    source = put(
        tmp_path / "in",
        {name: data + name.encode() * (data == FORMS["plain.png"]) for name, data in forms.items()} | strays,
    )
    manifest, found = packed(source, tmp_path / "out", size="30x44"), contents(tmp_path / "out")
    (chunk,) = find_inputs([Location.of(source)], "test").chunks
    originals = [image for _, image in replace(chunk, pixel_ranges=manifest.pixel_ranges).images(44)]
    explained = dict(zip(chunk.names, as_samples(originals, manifest), strict=True))
    assert manifest.shape == [30, 44, 1] and sorted(found["name"]) == sorted(forms) == chunk.names
    for name, values in zip(found["name"], found["values"], strict=True):
        assert np.array_equal(values, explained[name][..., 0])
        assert np.abs(values.astype(int) - found["values"][0]).mean() < 1.5


@pytest.mark.parametrize(
    "data", [saved(COLOUR), deep_colour_png(deep(COLOUR, 12)), dicom(COLOUR, "RGB")], ids=["png", "deep", "dicom"]
)
def test_colour_is_kept(data):
    assert np.array_equal(read_image(data, "x"), COLOUR)


def test_a_pil_image_of_16_bit_colour_is_read_as_its_file_is():
    opened = Image.open(io.BytesIO(deep_colour_png(deep(COLOUR, 12))))
    sample_format = SampleFormat(shape=COLOUR.shape, fit="stretch", pixel_ranges=PixelRanges())
    assert np.array_equal(as_samples([opened], sample_format)[0], COLOUR)


def test_what_is_transparent_is_black():
    assert read_image(saved(np.dstack([COLOUR, 0 * GREY])), "x.png").max() == 0


@pytest.mark.parametrize("name", ["RG1_UNCR.dcm", "RG1_J2KI.dcm"])
def test_a_real_monochrome1_chest_has_bright_bones(name):
    data = (files("data_store") / "data" / name).read_bytes()
    assert pydicom.dcmread(io.BytesIO(data), stop_before_pixels=True).PhotometricInterpretation == "MONOCHROME1"
    chest = load_image(data, name, (100, 100, 1), "stretch")
    spine, lung = chest[60:90, 47:53], chest[20:40, 25:38]
    assert spine.mean() > lung.mean() + 40


def test_lossless_jpeg_in_dicom_is_decoded():
    data = (files("data_store") / "data" / "JPEG-LL.dcm").read_bytes()
    assert read_image(data, "scan.dcm").std() > 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "not a JPEG"),
        (saved(GREY, "JPEG")[:-400], "truncated"),
        (saved(GREY)[:-400], "truncated"),
        (dicom(GREY)[:-400], "less than expected"),
        (raw_png(50_000, 50_000, 8, 0), "limit of"),
        (raw_png(9_000, 9_000, 8, 0), "limit of"),
        (dicom(GREY, Rows=60_000, Columns=60_000), "limit of"),
        (dicom(np.stack([GREY, GREY])), "2 frames"),
        (saved(GREY, "TIFF", save_all=True, append_images=[Image.fromarray(GREY)]), "2 frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_image_is_named_with_the_cause(data, cause):
    with pytest.raises(UserError, match=f"scan 7.*{cause}"):
        read_image(data, "scan 7")


def test_a_large_jpeg_loads_as_if_it_were_decoded_in_full():
    data = saved(Image.fromarray(GREY).resize((1201, 997)), "JPEG", quality=95)
    slow = fit_image(read_image(data, "x"), (64, 64, 1), "crop")
    assert np.abs(load_image(data, "x", (64, 64, 1), "crop").astype(int) - slow).mean() < 1


def test_pad_and_crop_keep_the_proportions():
    wide = np.tile(np.repeat(np.uint8([10, 200, 200, 10]), 2), (4, 1))[..., None]
    assert (fit_image(wide, (4, 4, 1), "crop") == 200).all()
    padded = fit_image(wide, (8, 8, 3), "pad")
    assert (padded[2:6] == wide).all() and not padded[:2].any() and not padded[6:].any()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(24, 90), min_size=4, max_size=4), st.sampled_from(["stretch", "pad", "crop"]))
def test_an_edit_goes_back_to_where_its_pixels_came_from(sides, fit):
    down, across = np.meshgrid(np.linspace(40, 120, sides[0]), np.linspace(0, 120, sides[1]), indexing="ij")
    original = (down + across).astype(np.uint8)[..., None]
    back = unfit_edit(fit_image(original, (*sides[2:], 1), fit).astype(np.float32), sides[:2], fit)
    assert back.shape == original.shape and back.dtype == np.float32
    assert fit == "crop" or back.all()
    assert np.abs(back - original)[back != 0].mean() < 3


def test_jpeg_is_baseline_and_png_is_exact():
    assert "progressive" not in Image.open(io.BytesIO(encode_image(COLOUR, "jpg"))).info
    assert np.array_equal(read_image(encode_image(COLOUR, "png"), "x"), COLOUR)
