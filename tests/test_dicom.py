"""DICOM files as scanners write them pack to the picture that a viewer shows."""

import io
from importlib.resources import files

import numpy as np
import pydicom
import pytest
from pack_support import contents, dicom, flat, packed, put

from cfx_dist.errors import UserError

RAMP = np.tile(np.linspace(0, 1, 8), (8, 1))
TWELVE = np.rint(4095 * RAMP).astype("u2")
WINDOW = {"WindowCenter": 2048, "WindowWidth": 4096}


def table(descriptor, entries, vr="OW"):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", descriptor)
    item.add_new("LUTData", vr, entries.tobytes() if vr == "OW" else entries.tolist())
    return [item]


def voi(bits, white, dtype="<u2", vr="OW"):
    return dicom(TWELVE, bits=12, VOILUTSequence=table([4096, 0, bits], np.linspace(0, white, 4096).astype(dtype), vr))


def enhanced():
    window, group = pydicom.Dataset(), pydicom.Dataset()
    window.WindowCenter, window.WindowWidth = 512, 1024
    group.FrameVOILUTSequence = [window]
    return dicom(TWELVE // 4, bits=12, SharedFunctionalGroupsSequence=[group])


def bare(implicit):
    header, stream = pydicom.dcmread(io.BytesIO(dicom(TWELVE, bits=12))), io.BytesIO()
    del header.file_meta
    header.preamble = None
    header.save_as(stream, implicit_vr=implicit, little_endian=True)
    return stream.getvalue()


RAMPS = {
    "table of 16 bits with entries of 12": voi(16, 4095),
    "table of 8 bits in words": voi(8, 255),
    "table of 8 bits in bytes": voi(8, 255, "u1"),
    "table as numbers": voi(15, 32767, vr="US"),
    "empty table": dicom(TWELVE, bits=12, VOILUTSequence=table([4096, 0, 16], np.zeros(0, "u2")), **WINDOW),
    "modality table": dicom(
        4095 - TWELVE, bits=12, ModalityLUTSequence=table([4096, 0, 16], np.arange(4095, -1, -1, "u2")), **WINDOW
    ),
    "negative slope": dicom(4095 - TWELVE, bits=12, RescaleSlope=-1, RescaleIntercept=4095, **WINDOW),
    "negative slope alone": dicom(4095 - TWELVE, bits=12, RescaleSlope=-1, RescaleIntercept=4095),
    "empty rescale": dicom(TWELVE, bits=12, RescaleSlope=None, RescaleIntercept=None, **WINDOW),
    "empty window": dicom(TWELVE, bits=12, WindowCenter=None, WindowWidth=None),
    "inverse": dicom(4095 - TWELVE, bits=12, PresentationLUTShape="INVERSE", **WINDOW),
    "inverse once": dicom(4095 - TWELVE, "MONOCHROME1", 12, PresentationLUTShape="INVERSE", **WINDOW),
    "enhanced": enhanced(),
    "no preamble": bare(implicit=True),
    "no preamble, explicit": bare(implicit=False),
}


def pictures(tmp_path, scans):
    others = {f"{n}.png": flat(n) for n in range(3)}
    packed(put(tmp_path / "in", scans | others), tmp_path / "out")
    return contents(tmp_path / "out").set_index("name")["values"]


@pytest.mark.parametrize("form", RAMPS)
def test_a_ramp_goes_from_black_to_white(tmp_path, form):
    assert np.abs(pictures(tmp_path, {"scan": RAMPS[form]})["scan"] - 255 * RAMP).max() < 1.5


def test_the_stored_bits_say_what_is_white(tmp_path):
    found = pictures(tmp_path, {"dim.dcm": dicom(np.full((8, 8), 900, "u2"), bits=12)})
    assert (found["dim.dcm"] == 56).all()


def test_padding_is_black_and_takes_no_part_in_the_scaling(tmp_path):
    anatomy = np.int16(3000 * RAMP - 1000)
    padded = np.where(np.arange(8)[:, None] < 2, np.int16(-32768), anatomy)
    found = pictures(
        tmp_path, {"a.dcm": dicom(padded, bits=16, PixelPaddingValue=-32768), "b.dcm": dicom(anatomy, bits=16)}
    )
    assert not found["a.dcm"][:2].any() and np.abs(found["a.dcm"][2:] - 255 * RAMP[2:]).max() < 1
    assert np.array_equal(found["a.dcm"][2:], found["b.dcm"][2:])


def test_a_hounsfield_unit_is_one_grey_level_whatever_the_scanners_offset(tmp_path):
    units = np.int16(2000 * RAMP - 1000)
    offset = dicom(np.uint16(units // 2 + 1024), bits=12, RescaleSlope=1, RescaleIntercept=-1024)
    found = pictures(tmp_path, {"a.dcm": dicom(units, bits=16), "b.dcm": offset})
    assert np.abs(found["b.dcm"] - (63.75 + 127.5 * RAMP)).max() < 1


def test_a_file_that_crashes_its_decoder_is_named_and_can_be_skipped(tmp_path):
    whole = (files("data_store") / "data" / "JPEG-LL.dcm").read_bytes()
    broken = bytearray(whole)
    broken[whole.index(b"\xff\xd8") + 6] ^= 1  # in the precision of the frame
    scans = {"broken.dcm": bytes(broken), "whole.dcm": whole}
    with pytest.raises(UserError, match=r"broken\.dcm: its compressed pixels crash the decoder"):
        pictures(tmp_path, scans)
    packed(
        tmp_path / "in",
        tmp_path / "out",
        skip_damaged=True,
    )
    assert "whole.dcm" in set(contents(tmp_path / "out")["name"])
