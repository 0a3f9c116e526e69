"""The counts that `cfx pack` prints."""

import pandas as pd

from cfx_dist.data.labels import PREFIX
from cfx_dist.data.manifest import SPLITS, Label

CLASSES_SHOWN = 20


def count_table(rows: pd.DataFrame, labels: list[Label], finding: str | None) -> str:
    """Samples, patients and each label's classes, with a column for each split."""
    parts = [rows["split"] == split for split in SPLITS]
    lines = [["", *SPLITS], ["samples", *(f"{part.sum():,}" for part in parts)]]
    if (known := rows["patient"] != "").any():
        lines.append(["patients", *(f"{rows['patient'][part & known].nunique():,}" for part in parts)])
    for label in labels:
        values = [rows[PREFIX + label.name][part] for part in parts]
        if label.kind == "value":
            lines.append([f"{label.name}: mean", *(f"{split.mean():.4g}" for split in values)])
        for number, name in enumerate(label.classes[:CLASSES_SHOWN]):
            name = {label.name: "yes", f"no {label.name}": "no"}.get(name, name)
            lines.append([f"{label.name}: {name}", *(f"{(split == number).sum():,}" for split in values)])
        if (hidden := len(label.classes) - CLASSES_SHOWN) > 0:
            counts = (f"{(split >= CLASSES_SHOWN).sum():,}" for split in values)
            lines.append([f"{label.name}: {hidden:,} more classes", *counts])
        if any(split.isna().any() for split in values):
            lines.append([f"{label.name}: unknown", *(f"{split.isna().sum():,}" for split in values)])
    width = max(len(line[0]) for line in lines)
    text = [line[0].ljust(width) + "".join(cell.rjust(11) for cell in line[1:]) for line in lines]
    if len(labels) > 1:
        text.append(f"The finding is '{finding}'." if finding else "No label is the finding: --finding names one.")
    return "\n".join(text)
