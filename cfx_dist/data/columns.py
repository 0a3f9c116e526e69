"""What a table's columns are for, as far as their names tell."""

import re

from cfx_dist.data.catalog import plain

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
    return bool(PATIENT.fullmatch(plain(name)))


def names_a_label(name: str) -> bool:
    return bool(LABEL.fullmatch(plain(name)))


def is_personal(name: str) -> bool:
    return bool(PERSONAL.search(words(name)))


def is_identifying(name: str) -> bool:
    return not names_a_label(name) and (
        names_patients(name) or is_personal(name) or bool(IDENTIFYING.search(words(name)))
    )


def may_name_groups(name: str) -> bool:
    return bool(GROUP.fullmatch(words(name))) and not names_a_label(name) and not is_personal(name)
