"""The tables of CheXpert, NIH ChestX-ray14 and MIMIC-CXR-JPG, as they are published."""

from dataclasses import dataclass, field

import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.manifest import canonical_name
from cfx_dist.errors import UserError
from cfx_dist.packing.columns import find_column
from cfx_dist.packing.sources.csv_reader import TABLE_SUFFIXES, Header, read_cells, read_header
from cfx_dist.storage.location import Location, is_stray

CHEXPERT_FINDINGS = (
    *("No Finding", "Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema"),
    *("Consolidation", "Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other"),
    *("Fracture", "Support Devices"),
)


@dataclass
class Layout:
    """A table with a row for each image."""

    cells: pd.DataFrame
    paths: pd.Series
    path_column: str | None = None
    labels: list[str] | None = None  # None where any column may be one
    coded: bool = False
    notes: list[str] = field(default_factory=list)


def recognise(file: Location, cells: pd.DataFrame, path_column: str | None, settings: PackSettings) -> Layout:
    columns = list(cells.columns)
    if _is_mimic(columns) and path_column in (None, find_column(columns, "dicom_id")):
        return _mimic(file, cells, settings)
    if path_column is None:
        raise UserError(f"Found no column of image paths in {file}. Name it with --path-column.")
    layout = Layout(cells, cells[path_column], path_column)
    if _findings(columns) and (find_column(columns, "Frontal/Lateral", "AP/PA") or len(_findings(columns)) == 14):
        layout.labels, layout.coded, layout.notes = _findings(columns), True, ["The table is in CheXpert's layout."]
    elif joined := find_column(columns, "Finding Labels"):
        layout.labels, layout.notes = [joined], ["The table is in NIH ChestX-ray14's layout."]
    return layout


def _findings(columns: list[str]) -> list[str]:
    known = set(map(canonical_name, CHEXPERT_FINDINGS))
    return [column for column in columns if canonical_name(column) in known]


def _is_mimic(columns: list[str]) -> bool:
    has_ids = find_column(columns, "subject_id") and find_column(columns, "study_id")
    return bool(has_ids and (_findings(columns) or find_column(columns, "dicom_id")))


def mimic_labels(headers: dict[Location, Header]) -> list[Location]:
    """MIMIC's tables of findings among these. CheXpert's labeller sorts before NegBio's."""
    return sorted(file for file, header in headers.items() if _is_mimic(header.names) and _findings(header.names))


def _mimic(file: Location, cells: pd.DataFrame, settings: PackSettings) -> Layout:
    """Join the findings of each study, the table of images and the official splits, from whichever was given."""
    beside = [file.parent / name for name in file.parent.files(recursive=False) if not is_stray(name)]
    tables = [other for other in beside if other.name.lower().endswith(TABLE_SUFFIXES) and other != file]
    headers = {other: h for other in tables if (h := read_header(other, settings)) and _is_mimic(h.names)}
    cells, used = _with_plain_ids(cells), [file.name]

    def join(key: str, needed: str, choices: list[Location]) -> pd.DataFrame:
        choices = [other for other in choices if find_column(headers[other].names, needed)]
        if not choices or find_column(cells.columns, needed):
            return cells
        used.append(choices[0].name)
        more = _with_plain_ids(read_cells(choices[0], settings)[0])
        more = more[[key, *(column for column in more.columns if column not in cells)]]
        return cells.merge(more, on=key, how="left" if "dicom_id" in cells else "right").fillna("")

    for needed in ("ViewPosition", "dicom_id", "split"):
        cells = join("dicom_id" if "dicom_id" in cells else "study_id", needed, list(headers))
    if "dicom_id" not in cells:
        raise UserError(
            f"{file} labels MIMIC-CXR's studies, but the table of their images is not beside it. "
            "Put mimic-cxr-2.0.0-metadata.csv.gz in the same folder."
        )
    if not _findings(list(cells.columns)) and (labelled := mimic_labels(headers)):
        cells = join("study_id", _findings(headers[labelled[0]].names)[0], labelled)
    subject, study = cells["subject_id"], cells["study_id"]
    paths = "files/p" + subject.str.slice(0, 2) + "/p" + subject + "/s" + study + "/" + cells["dicom_id"] + ".jpg"
    note = f"The table is in MIMIC-CXR's layout: joined {', '.join(used)}."
    return Layout(cells, paths, labels=_findings(list(cells.columns)), coded=True, notes=[note])


def _with_plain_ids(cells: pd.DataFrame) -> pd.DataFrame:
    names = ("subject_id", "study_id", "dicom_id")
    return cells.rename(columns={find_column(cells.columns, name): name for name in names})
