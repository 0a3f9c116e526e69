"""Columns as people fill them in, turned into numbers with a meaning."""

import re
import unicodedata

import numpy as np
import pandas as pd

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.manifest import Label, canonical_name
from cfx_dist.errors import UserError
from cfx_dist.packing.catalog import Catalog
from cfx_dist.packing.columns import find_column, names_a_label, need_column

PREFIX = "label:"
MAX_CLASSES = 1000
MAX_GRADES = 10  # a column of more whole numbers than this is a measurement, unless its name says otherwise
CLASS_COLUMNS = ("label", "labels", "class", "cls", "category", "finding", "diagnosis")
BLANKS = {"", "na", "n/a", "#n/a", "#div/0!", "#value!", "nan", "null", "-", "–", "—", "?"}
YES_NO = {
    **dict.fromkeys(["yes", "y", "x", "true", "positive", "pos", "present", "ja", "oui", "wahr", "vrai"], 1.0),
    **dict.fromkeys(["no", "n", "false", "negative", "neg", "absent", "nein", "non", "falsch", "faux"], 0.0),
    "uncertain": -1.0,
}
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
GROUPED_DIGITS = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[,. '])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")
EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
PERSONAL_CELL = re.compile(r".*(\d{5}|\d[-/. ]\d+[-/. ]\d|@).*")  # a phone number, a postcode, a date or an address
HEALTHY = re.compile(r"(normal|healthy|negative|neg|benign|control|absent|false|none|no|not|non|without|ok)s?(\b|_)")


class NotALabel(UserError):
    """Why a column cannot be a label. It stops the command only if the user counts on that column."""


def label_columns(rows: pd.DataFrame) -> list[str]:
    return [column for column in rows.columns if column.startswith(PREFIX)]


def add_labels(catalog: Catalog, settings: PackSettings) -> None:
    """Settle the catalog's `labels` and `finding`, and give its rows a float32 column for each label."""
    asked = (need_column(catalog.columns.columns, name, "--labels") for name in settings.labels)
    named = [name for column in asked for name in catalog.lists.get(column, [column])]
    candidates = named or catalog.label_columns
    if settings.finding:
        finding: str | None = need_column(catalog.columns.columns, settings.finding, "--finding")
        if listed := catalog.lists.get(finding or ""):
            raise UserError(
                f"--finding: '{finding}' lists several findings in a cell. Name one, such as '{listed[0]}'."
            )
    else:
        usual = find_column(candidates, catalog.finding or "label", *CLASS_COLUMNS, "target")
        finding = candidates[0] if len(candidates) == 1 and named else usual
    labels, numbers, unasked = [], {}, []
    for name in dict.fromkeys([*candidates, *([finding] if finding else [])]):
        column, wanted = catalog.columns[name], name == finding or name in named
        try:
            label, values = _read(name, column, catalog.coded, wanted)
        except NotALabel as reason:
            if name in named or (name == finding and (settings.finding or column.ne("").any())):
                raise UserError(f"{reason} Correct the column, or name the labels to keep with --labels.") from None
            catalog.notes.append(f"Not kept as a label: {reason}")
            continue
        if wanted or _is_plainly_a_label(label, column, alone=len(candidates) == 1):
            labels.append(label)
            numbers[name] = values
        else:
            unasked.append(name)
    if unasked:
        catalog.notes.append(
            f"Not stored, since they may not be labels: {', '.join(unasked)}. --labels names those to keep."
        )
    if finding not in numbers:
        finding = labels[0].name if len(labels) == 1 else None
    catalog.rows = catalog.rows.assign(**{PREFIX + name: values for name, values in numbers.items()})
    catalog.labels, catalog.finding = labels, finding
    _settle(catalog, settings)


def _is_plainly_a_label(label: Label, column: pd.Series, alone: bool) -> bool:
    """Shards are copied widely. Unasked, they get a label's name, yes and no, grades, or a table's only column."""
    if not isinstance(column.dtype, pd.StringDtype) or names_a_label(label.name):
        return True
    if label.kind == "binary" and _is_negative(*label.classes):  # which yes and no are named to be
        return True
    if label.classes and all(name.isdecimal() and int(name) <= MAX_GRADES for name in label.classes):
        return True
    cells = column.drop_duplicates()
    measured = label.kind == "value" and cells.str.contains(r"[.,]\d*[1-9]").any()
    return alone and bool(measured or not cells.str.fullmatch(PERSONAL_CELL).any())


def _settle(catalog: Catalog, settings: PackSettings) -> None:
    """Apply the policies for uncertain and blank labels."""
    blank = {"auto": "negative" if catalog.coded else "unknown"}.get(settings.blank, settings.blank)
    finding, binary = catalog.finding, [PREFIX + label.name for label in catalog.labels if label.kind == "binary"]
    if settings.uncertain == "auto" and not catalog.coded:
        _read_signs(catalog, binary, finding, settings)
    if "drop" in (blank, settings.uncertain):
        if finding is None:
            raise UserError("`drop` needs to know which label matters. Name it with --finding.")
        if blank == "drop":
            catalog.keep(catalog.rows[PREFIX + finding].notna(), f"'{finding}' is blank")
        if settings.uncertain == "drop" and PREFIX + finding in binary:
            catalog.keep(catalog.rows[PREFIX + finding] != -1, f"'{finding}' is uncertain")
    if blank == "drop":
        blank = "negative" if catalog.coded else "unknown"
    counts = {"uncertain": 0, "blank": 0}
    fates = {"uncertain": "unknown" if settings.uncertain in ("auto", "drop") else settings.uncertain, "blank": blank}
    for column in binary:
        values = catalog.rows[column].to_numpy(copy=True)
        for kind, cells in (("uncertain", values == -1), ("blank", np.isnan(values))):
            counts[kind] += int(cells.sum())
            values[cells] = {"negative": 0, "positive": 1, "unknown": np.nan}[fates[kind]]
        blanks = catalog.rows[column].isna().any()
        if settings.blank == "auto" and column == f"{PREFIX}{finding}" and blanks and 0 not in values:
            raise UserError(
                f"'{finding}' marks some images and leaves the others blank, so none is negative. "
                "If a blank means no, add --blank negative; if it means not known, add --blank unknown."
            )
        catalog.rows[column] = values
    catalog.notes += [f"Read {n:,} {kind} labels as {fates[kind]} (--{kind})." for kind, n in counts.items() if n]


def _read_signs(catalog: Catalog, binary: list[str], finding: str | None, settings: PackSettings) -> None:
    """In a column of 1 and -1 without a 0, -1 means no. Beside blanks it may also mean uncertain."""
    seen = {column: set(catalog.rows[column].dropna().unique()) for column in binary}
    uncertain_elsewhere = any(values >= {-1, 0} for values in seen.values())
    for column in (column for column in binary if seen[column] == {-1, 1}):
        name, blanks = column.removeprefix(PREFIX), catalog.rows[column].isna().any()
        if catalog.columns[name].astype(str).str.casefold().eq("uncertain").any() or (blanks and uncertain_elsewhere):
            continue
        if not blanks or settings.blank != "auto":
            catalog.rows[column] = catalog.rows[column].clip(lower=0)
            catalog.notes.append(f"Read -1 in '{name}' as negative (--uncertain).")
        elif name == finding:
            raise UserError(
                f"'{name}' holds 1, -1 and blanks. If -1 means no, add --uncertain negative. If it means uncertain, "
                "and a blank means no, add --uncertain unknown --blank negative."
            )


def tidy(cell: object) -> str:
    """A cell as text, with one kind of space, letter and digit."""
    return " ".join(unicodedata.normalize("NFKC", str(cell)).replace("\0", "").split())


def to_number(text: str) -> float | None:
    """The number in a cell, with a decimal point or comma; NaN for a blank; None for anything else."""
    text = tidy(text).casefold().replace("−", "-").lstrip("'")
    if text.lstrip("+-") in ("inf", "infinity"):
        return np.inf
    if text in BLANKS:
        return np.nan
    if (grouped := GROUPED_DIGITS.fullmatch(text)) and not EITHER_WAY.fullmatch(text):
        text = text.replace(grouped["mark"], "")
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else None


def _read(name: str, column: pd.Series, coded: bool, wanted: bool) -> tuple[Label, np.ndarray]:
    """A column's meaning and its float32 values. In a binary label, -1 is uncertain."""
    codes, distinct = pd.factorize(column)
    texts = [tidy(cell) for cell in distinct]
    is_text = isinstance(column.dtype, pd.StringDtype)
    if isinstance(column.dtype, pd.CategoricalDtype):
        label, values = _classes(name, texts, texts)
    elif not is_text:
        values = [float(cell) for cell in distinct]
        if column.dtype.kind != "f" and len(values) > MAX_CLASSES:
            raise _too_many_classes(name, len(values), "save them as floats")
        label, values = _numbers(name, values, column.dtype.kind != "f", coded)
    else:
        label, values = _text(name, texts, np.bincount(codes, minlength=len(texts)), coded, wanted)
    if (np.abs(values) > np.finfo(np.float32).max).any():
        raise NotALabel(f"'{name}' holds a number that is infinite, or too large for float32.")
    return label, np.array([*values, np.nan], np.float32)[codes]


def _too_many_classes(name: str, count: int, fix: str) -> NotALabel:
    return NotALabel(
        f"'{name}' has {count:,} different whole numbers, and a label has at most {MAX_CLASSES:,} classes. "
        f"If they are values to regress, {fix}."
    )


def _yes_and_no(texts: list[str]) -> dict[str, float]:
    """ANSWERS, unless the cells only happen to be among them, as the classes X and Y are."""
    cells = {text.casefold() for text in texts}
    one_meaning = {YES_NO.get(cell) for cell in cells} in ({0}, {1}) and len({cell[:1] for cell in cells}) > 1
    if cells >= {"x", "y"} or one_meaning:
        return {}
    return YES_NO | ({"+": 1.0, "-": 0.0} if "+" in texts else {})


def _text(name: str, texts: list[str], counts: np.ndarray, coded: bool, wanted: bool) -> tuple[Label, list[float]]:
    yes_no = _yes_and_no(texts)
    parsed = [yes_no.get(text.casefold(), to_number(text)) for text in texts]
    words = [text for text, number in zip(texts, parsed, strict=True) if number is None]
    numbers = [np.nan if number is None else number for number in parsed]
    filled = int(counts[~np.isnan(numbers)].sum())
    if not words:
        if not filled and not coded:
            raise NotALabel(f"'{name}' is empty.")
        _check_marks(name, texts)
        known = {number for number in numbers if not np.isnan(number)}
        whole = all(number.is_integer() for number in known)
        numbered = names_a_label(name) and bool(known) and min(known) in (0, 1) and max(known) <= len(known)
        classes = whole and (numbered or find_column([name], *CLASS_COLUMNS) is not None)
        if classes and len(known) > MAX_CLASSES:
            raise _too_many_classes(name, len(known), "call the column `value`")
        return _numbers(name, numbers, classes or (whole and len(known) <= min(MAX_GRADES, max(2, filled // 2))), coded)
    numerals = [text[:1].isdigit() and number is not None for text, number in zip(texts, parsed, strict=True)]
    grades = len(texts) <= 2 * MAX_GRADES and any(number > 1 for number in numbers)  # such as 1, 2, 3, 4a, 4b
    if coded or (2 * counts[numerals].sum() >= counts.sum() and (not grades or any("." in text for text in texts))):
        raise NotALabel(f"'{name}' holds '{words[0][:40]}' among its numbers.")
    keys = [None if text.casefold() in BLANKS else text.casefold() for text in texts]
    different = len(set(keys) - {None})
    # Names, dates and remarks are mostly different from row to row, and must not reach the manifest.
    if different > MAX_CLASSES or (not wanted and 2 * different > counts[[key is not None for key in keys]].sum()):
        raise NotALabel(f"'{name}' has {different:,} different values, so it reads as free text.")
    if different == 1 and not wanted:
        raise NotALabel(f"'{name}' has only one value.")
    commonest_first = np.argsort(-counts, kind="stable")
    label, values = _classes(name, [texts[i] for i in commonest_first], [keys[i] for i in commonest_first])
    return label, [values[rank] for rank in np.argsort(commonest_first)]


def _check_marks(name: str, texts: list[str]) -> None:
    """1,234 is read as a decimal only where other cells have decimal commas, and 1.234 only where none has."""
    doubtful = [text for text in texts if EITHER_WAY.fullmatch(text)]
    commas = any(re.fullmatch(r"[^,]*,\d+", text) and not EITHER_WAY.fullmatch(text) for text in texts)
    if odd := next((text for text in doubtful if ("." in text) == commas), None):
        raise NotALabel(f"'{name}' holds '{odd}', where the mark may stand for decimals or thousands.")


def _numbers(name: str, numbers: list[float], graded: bool, coded: bool) -> tuple[Label, list[float]]:
    known = {number for number in numbers if not np.isnan(number)}
    if known <= {-1, 0, 1}:
        classes = ["negative", "positive"] if find_column([name], *CLASS_COLUMNS, "target") else [f"no {name}", name]
        return Label(name=name, kind="binary", classes=classes), numbers
    if coded:
        raise NotALabel(f"'{name}' holds {max(known - {-1, 0, 1}):g}, where 1, 0, -1 or a blank belongs.")
    if not graded:
        return Label(name=name, kind="value"), numbers
    keys = [None if np.isnan(number) else str(int(number)) for number in numbers]
    return _classes(name, [key or "" for key in keys], keys)


def _classes(name: str, texts: list[str], keys: list[str] | list[str | None]) -> tuple[Label, list[float]]:
    """Cells with one key are one class, spelled as the first of them. A key of None is blank."""
    spelling = {key: text for key, text in reversed(list(zip(keys, texts, strict=True))) if key is not None}
    order = sorted(spelling, key=lambda key: (0, int(key), key) if re.fullmatch(r"-?\d+", key) else (1, 0, key))
    if len(order) == 2 and _is_negative(order[1], order[0]) and not _is_negative(order[0], order[1]):
        order.reverse()
    index = {key: float(number) for number, key in enumerate(order)}
    label = Label(name=name, kind="binary" if len(order) == 2 else "classes", classes=[spelling[key] for key in order])
    return label, [np.nan if key is None else index[key] for key in keys]


def _is_negative(name: str, other: str) -> bool:
    negations = {prefix + canonical_name(other) for prefix in ("no", "non", "not")} | {"nofinding", "nofindings"}
    return (
        bool(HEALTHY.match(name.casefold()))
        or canonical_name(name) in negations
        or canonical_name(other) == "un" + canonical_name(name)
    )
