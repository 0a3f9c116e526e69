"""A table's cells as text, however a spreadsheet saved it."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO

import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.images import SUFFIXES
from cfx_dist.errors import UserError
from cfx_dist.packing.columns import find_column
from cfx_dist.storage.location import Location

TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
SEPARATORS = ",;\t|"
LINES_SEARCHED = 50
PATH_COLUMNS = (
    *("path", "image path", "file path", "img path", "image index", "file name", "image name", "image file"),
    *("file", "image", "img", "image id", "dicom id"),
)


@dataclass(frozen=True)
class Header:
    separator: str
    line: int  # how many lines stand above it
    names: list[str]
    path_column: str | None


@contextmanager
def _text(file: Location, settings: PackSettings) -> Iterator[IO[str]]:
    try:
        with file.open() as stream:
            content = gzip.GzipFile(fileobj=stream) if file.suffix == ".gz" else stream
            yield io.TextIOWrapper(content, encoding=settings.encoding)  # type: ignore[type-var]
    except UnicodeError:
        raise UserError(
            f"{file} is not {settings.encoding.removesuffix('-sig')} text. Save it as CSV UTF-8, "
            "or name its encoding, such as --encoding cp1252, or --encoding utf-16 for Excel's Unicode Text."
        ) from None
    except (pd.errors.ParserError, csv.Error, OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read the table {file}: {str(error).strip()}. Correct it or save it again.") from None


def read_header(file: Location, settings: PackSettings) -> Header | None:
    """The header is the row above the first image's name or, where names lack extensions, a row of known names."""
    with _text(file, settings) as text:
        lines = list(islice(text, LINES_SEARCHED))
        found = [header for separator in SEPARATORS if (header := _header(lines, separator, settings))]
    return max(found, key=lambda header: sum(map(bool, header.names)), default=None)


def _header(lines: list[str], separator: str, settings: PackSettings) -> Header | None:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, start = [], 0
    for row in reader:
        if any(cells := [" ".join(cell.split()) for cell in row]):
            rows.append((start, cells))
        start = reader.line_num
    known = [settings.path_column] if settings.path_column else PATH_COLUMNS
    named = [(line, cells) for line, cells in rows if find_column(cells, *known, "study id")]
    for number, (start, cells) in enumerate(rows):
        if pictured := [column for column, cell in enumerate(cells) if cell.lower().endswith(SUFFIXES)]:
            above = [row for row in named if row[0] < start] or rows[:number]
            if not above:
                return Header(separator, -1, cells, None)
            line, names = above[-1]
            names = names + [""] * (pictured[0] + 1 - len(names))
            names[pictured[0]] = names[pictured[0]] or "path"
            choices = [names[column] for column in pictured if column < len(names)]
            return Header(separator, line, names, find_column(choices, *PATH_COLUMNS) or choices[0])
    if not named:
        return None
    line, names = max(named, key=lambda row: sum(map(bool, row[1])))
    return Header(separator, line, names, find_column(names, *known))


def read_cells(file: Location, settings: PackSettings) -> tuple[pd.DataFrame, str | None]:
    """The table's named columns, stripped, without empty rows; and which of them holds the images' paths."""
    header = read_header(file, settings)
    if header is None:
        raise UserError(
            f"Found no header with a column of image paths in the first {LINES_SEARCHED} lines of {file}. Name the "
            "column with --path-column, or delete the lines above the header."
        )
    if header.line < 0:
        raise UserError(f"{file} has no header. Add a first row that names the columns, such as path,label.")
    names = [name for name in header.names if name]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{file} has two columns called '{twice[0]}'. Rename one of them.")
    with _text(file, settings) as text:
        for _ in range(header.line):
            text.readline()
        # One column more than the header's catches rows whose cells have shifted.
        width = len(header.names)
        cells = pd.read_csv(
            text,
            sep=header.separator,
            header=None,
            names=range(width + 1),
            dtype=str,
            na_filter=False,
            skipinitialspace=True,
        )
    cells = cells.iloc[1:].apply(lambda column: column.str.strip())
    if (spilled := cells[width] != "").any():
        raise UserError(
            f"In {file}, the row '{header.separator.join(cells[spilled].iloc[0])[:200]}' has more cells than the "
            f"header. Put quotes around cells that hold a '{header.separator}'."
        )
    cells = cells[[number for number, name in enumerate(header.names) if name]].set_axis(names, axis=1)
    repeats_header = (cells == names).all(axis=1)
    return cells[(cells != "").any(axis=1) & ~repeats_header].reset_index(drop=True), header.path_column
