"""DICOM files as a viewer shows them."""

import io

import numpy as np
import pydicom
from pydicom import pixels

from cfx_dist.data.images import check_size, to_8_bits, value_range
from cfx_dist.errors import UserError
from cfx_dist.storage import Location


def read_dicom(data: bytes, name: str) -> np.ndarray:
    """uint8 [H, W] or [H, W, 3], with the file's rescale and first window applied, and dense matter bright."""
    header = pydicom.dcmread(io.BytesIO(data), force=True)
    if "Rows" not in header:
        raise ValueError("this DICOM file holds no picture")
    check_size(name, header.Rows, header.Columns, int(header.get("NumberOfFrames") or 1))
    if "TransferSyntaxUID" not in header.file_meta:
        implicit = header.original_encoding[0]
        syntax = pydicom.uid.ImplicitVRLittleEndian if implicit else pydicom.uid.ExplicitVRLittleEndian
        header.file_meta.TransferSyntaxUID = syntax
    stored = header.pixel_array
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return to_8_bits(pixels.apply_color_lut(stored, header)[..., :3])
    if stored.ndim == 3:
        return to_8_bits(stored)
    grey = _windowed(stored, header)
    return 255 - grey if header.PhotometricInterpretation == "MONOCHROME1" else grey


def _windowed(stored: np.ndarray, header: pydicom.Dataset) -> np.ndarray:
    values = pixels.apply_modality_lut(stored, header)
    if header.get("VOILUTSequence"):
        depth = header.VOILUTSequence[0].LUTDescriptor[2]
        return to_8_bits(pixels.apply_voi(values.astype(np.int32), header), (0, 2**depth - 1))
    if header.get("WindowCenter") is not None and header.get("WindowWidth"):
        black, white = pixels.apply_windowing(np.array([-1e12, 1e12]), header)
        return to_8_bits(pixels.apply_windowing(values, header), (min(black, white), max(black, white)))
    if header.get("ModalityLUTSequence"):
        return to_8_bits(values)
    # Without a window, a linear rescale changes only which end is white.
    black, white = value_range(stored)
    return to_8_bits(stored, (white, black) if float(header.get("RescaleSlope") or 1) < 0 else (black, white))


def patient_of(file: Location) -> str:
    """The file's PatientID, or nothing. It keeps a patient in one split, and is never stored."""
    try:
        with file.open() as stream:
            header = pydicom.dcmread(stream, force=True, stop_before_pixels=True, specific_tags=["PatientID"])
        return str(header.get("PatientID") or "")
    except UserError:
        raise
    except Exception:  # A damaged file is named when its pixels are read.
        return ""
