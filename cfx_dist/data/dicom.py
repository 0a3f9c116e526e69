"""DICOM files as a viewer shows them: the modality, VOI and presentation transforms of PS3.3, section C.11."""

import io
import os
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, pixels, uid

from cfx_dist.data.intensity import RawImage, for_each_value, own_range, to_8_bits
from cfx_dist.storage.location import Location

DECODER_IDLE_SECONDS = 5
_decoders = threading.local()


def read_dicom(data: bytes, check_size: Callable[[int, int, int], None], per_image: bool) -> np.ndarray | RawImage:
    """uint8 [H, W] or [H, W, 3] where the file says how to show it, with dense matter bright.

    `per_image` is the rule for data of format 1, which knew no bit depth, padding or presentation shape.
    """
    header = _read(data)
    if "Rows" not in header:
        raise ValueError("this DICOM file holds no picture")
    check_size(header.Rows, header.Columns, int(header.get("NumberOfFrames") or 1))
    stored = _in_a_process_of_its_own(data) if _has_codec(header) else header.pixel_array
    if header.PhotometricInterpretation == "PALETTE COLOR":
        palette = pixels.apply_color_lut(np.arange(2**header.BitsStored, dtype=stored.dtype), header)[..., :3]
        return to_8_bits(palette, own_range(palette))[stored]
    inverse = header.get("PresentationLUTShape") == "INVERSE" and stored.ndim == 2 and not per_image
    inverted = inverse or header.PhotometricInterpretation == "MONOCHROME1"
    if stored.ndim == 2 and _has_voi(header):
        grey = for_each_value(lambda values: _voi(_modality(values, header), header), stored)
        return 255 - grey if inverted else grey
    values = for_each_value(lambda values: _modality(values, header), stored) if _is_rescaled(header) else stored
    if per_image:
        if _table(header, "ModalityLUTSequence"):
            return RawImage.of(values.astype(np.int32), inverted)
        return RawImage.of(stored, inverted != (_rescale(header)[0] < 0))
    declared = (0, 2**header.BitsStored - 1) if _declares_range(header) else None
    kind: Any = "floating" if stored.dtype.kind == "f" else "integer"
    return RawImage(values, kind, inverted, declared, _padding(stored, header))


def needs_range(data: bytes) -> bool:
    """Whether the header leaves it open which values are black and white."""
    header = _read(data, stop_before_pixels=True)
    return "Rows" in header and not _has_voi(header) and not _declares_range(header)


def _read(data: bytes, **options: Any) -> Dataset:
    header = pydicom.dcmread(io.BytesIO(data), force=True, **options)
    if "TransferSyntaxUID" not in header.file_meta:
        implicit = header.original_encoding[0]
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    # An enhanced image keeps the same attributes one level further down.
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for macro in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            if header.get(groups) and (items := header[groups][0].get(macro)):
                header.update(items[0])
    return header


def _has_codec(header: Dataset) -> bool:
    syntax = header.file_meta.TransferSyntaxUID
    return bool(syntax.is_compressed and syntax != uid.RLELossless)


def _stored_values(data: bytes) -> np.ndarray:
    return _read(data).pixel_array


def _silence() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _in_a_process_of_its_own(data: bytes) -> np.ndarray:
    """GDCM aborts its process on some damaged JPEG streams. Each thread has one, so the file at fault is known."""
    from joblib.externals import loky

    if getattr(_decoders, "pool", None) is None:
        _decoders.pool = loky.ProcessPoolExecutor(1, timeout=DECODER_IDLE_SECONDS, initializer=_silence)
    try:
        return _decoders.pool.submit(_stored_values, data).result()
    except BrokenExecutor:
        _decoders.pool = None
        raise ValueError("its compressed pixels crash the decoder") from None


def _first(header: Dataset, keyword: str) -> float | None:
    """An attribute's first value. Scanners also write attributes that are empty."""
    value = header.get(keyword)
    value = value[0] if isinstance(value, pydicom.multival.MultiValue) and len(value) else value
    return float(value) if isinstance(value, int | float) else None


def _table(header: Dataset, keyword: str) -> Dataset | None:
    items = header.get(keyword)
    return items[0] if items and items[0].get("LUTData") and items[0].get("LUTDescriptor") else None


def _rescale(header: Dataset) -> tuple[float, float]:
    return _first(header, "RescaleSlope") or 1, _first(header, "RescaleIntercept") or 0


def _is_rescaled(header: Dataset) -> bool:
    return _rescale(header) != (1, 0) or _table(header, "ModalityLUTSequence") is not None


def _has_voi(header: Dataset) -> bool:
    window = _first(header, "WindowCenter") is not None and (_first(header, "WindowWidth") or 0) > 0
    return window or _table(header, "VOILUTSequence") is not None


def _declares_range(header: Dataset) -> bool:
    """16 stored bits say nothing: many scanners write that for data of 10 or 12."""
    return header.get("BitsStored", 16) < 16 and not header.get("PixelRepresentation") and not _is_rescaled(header)


def _modality(stored: np.ndarray, header: Dataset) -> np.ndarray:
    if table := _table(header, "ModalityLUTSequence"):
        return _looked_up(stored, _entries(table, header), table, signed=stored.dtype.kind == "i").astype(np.float32)
    slope, intercept = _rescale(header)
    return stored.astype(np.float32) * slope + intercept


def _voi(values: np.ndarray, header: Dataset) -> np.ndarray:
    """Modality values as grey levels, by the first look-up table or window."""
    if table := _table(header, "VOILUTSequence"):
        entries, white = _entries(table, header), 2 ** table.LUTDescriptor[2] - 1
        # Plate readers declare 16 bits for entries of 12.
        span = (0, white) if white / 4 < entries.max() <= white else own_range(entries)
        signed = bool(header.PixelRepresentation) or _rescale(header)[1] < 0
        return _looked_up(values, to_8_bits(entries, span), table, signed)
    # pydicom derives its output range from the rescale, and turns it over when the slope is negative.
    window = Dataset()
    window.WindowCenter, window.WindowWidth = _first(header, "WindowCenter"), _first(header, "WindowWidth")
    window.PhotometricInterpretation, window.BitsStored, window.PixelRepresentation = "MONOCHROME2", 8, 0
    window.VOILUTFunction = header.get("VOILUTFunction") or "LINEAR"
    return pixels.apply_windowing(values, window).round().astype(np.uint8)


def _entries(table: Dataset, header: Dataset) -> np.ndarray:
    """Entries of 8 bits come one to a byte, or one to a word."""
    count, data = table.LUTDescriptor[0] % 2**16 or 2**16, table.LUTData
    if not isinstance(data, bytes):
        return np.array(data, ndmin=1)[:count]
    word = "<u2" if header.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
    return np.frombuffer(data, "u1" if table.LUTDescriptor[2] <= 8 and len(data) < 2 * count else word)[:count]


def _looked_up(values: np.ndarray, entries: np.ndarray, table: Dataset, signed: bool) -> np.ndarray:
    first = table.LUTDescriptor[1]
    first -= 2**16 * (signed and first >= 2**15)
    return entries[(values.astype(np.int64) - first).clip(0, len(entries) - 1)]


def _padding(stored: np.ndarray, header: Dataset) -> np.ndarray | None:
    ends = [_first(header, keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if ends[0] is None or stored.ndim == 3:
        return None
    values = np.array([end for end in ends if end is not None], np.int64).astype(stored.dtype)
    return (stored >= values.min()) & (stored <= values.max())


def patient_of(file: Location) -> str:
    """The file's PatientID, or nothing. It keeps a patient in one split, and is never stored."""
    try:
        with file.open() as stream:
            header = pydicom.dcmread(stream, force=True, stop_before_pixels=True, specific_tags=["PatientID"])
        return str(header.get("PatientID") or "")
    except Exception:  # A damaged or missing file is named when its pixels are read.
        return ""
