"""What a table's columns are for, as far as their names tell."""

import re
from collections.abc import Iterable

from cfx_dist.data.manifest import canonical_name
from cfx_dist.errors import UserError, suggest

_WHO = "patient|subject|subj|participant|person|pat|pt"
_TAG = "id|no|nr|num|number|code|key|uid|ref|idx|index"
PATIENT = re.compile(rf"({_WHO})({_TAG})?|({_TAG})({_WHO})|pid|mrn|patientname|case({_TAG})?|lesion({_TAG})")
GROUP = re.compile(rf"(.* )?({_TAG}|group|study|visit|exam|series|scan|slide|specimen|animal|donor|video|accession)")
_PERSONAL = "dob|birth|born|phone|tel|telephone|mobile|fax|e?mail|address|street|town|city|zip|post|postal|plz|ssn|nhs"
PERSONAL = re.compile(rf"\b({_PERSONAL}|\w*date|birth\w+|\w*phone|zipcode|postcode)\b")
IDENTIFYING = re.compile(r"\b(id|uid|key|url|index|\w*name|accession|unnamed|doctor|physician|radiologist|by)\b")
_LABEL = "labels?|class(es)?|cls|categor(y|ies)|findings?|diagnos[ie]s|dx|targets?|grade|diseases?|patholog(y|ies)"
_QUALIFIER = r"names?|id|idx|index|type|code|true|gt|ground|truth|final|primary|\d+"
LABEL = re.compile(rf"({_QUALIFIER})*({_LABEL})({_LABEL}|{_QUALIFIER})*")


def words(name: str) -> str:
    """`PatientID` and `patient_id` as `patient id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def names_patients(name: str) -> bool:
    return bool(PATIENT.fullmatch(canonical_name(name)))


def names_a_label(name: str) -> bool:
    return bool(LABEL.fullmatch(canonical_name(name)))


def is_personal(name: str) -> bool:
    return bool(PERSONAL.search(words(name)))


def is_identifying(name: str) -> bool:
    return not names_a_label(name) and (
        names_patients(name) or is_personal(name) or bool(IDENTIFYING.search(words(name)))
    )


def may_name_groups(name: str) -> bool:
    return bool(GROUP.fullmatch(words(name)))


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """The column that goes by the earliest of `names`, in any spelling."""
    exact = list(columns)
    spelled = {canonical_name(column): column for column in reversed(exact)}
    return next(
        (name if name in exact else spelled[canonical_name(name)] for name in names if canonical_name(name) in spelled),
        None,
    )


def need_column(columns: Iterable[str], name: str, option: str) -> str:
    choices = list(columns)
    if (column := find_column(choices, name)) is None:
        advice = suggest(name, choices) if choices else "This source has none."
        raise UserError(f"{option}: there is no column '{name}'. {advice}")
    return column
