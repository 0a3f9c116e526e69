"""An audit in words, as a page, and as a table of images."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cfx_dist.auditing.auditor import Audit
from cfx_dist.auditing.findings import LEVELS, Finding
from cfx_dist.auditing.marks import Mark
from cfx_dist.auditing.segmentation import enlarge
from cfx_dist.data.dataset import Split
from cfx_dist.data.images import fit_image
from cfx_dist.data.transforms import to_float
from cfx_dist.evaluation.html import picture_uri, render_page
from cfx_dist.inference.batch import as_text
from cfx_dist.inference.visualize import image_grid

CAVEAT = (
    "A finding says what the classifier relies on. Whether that is a shortcut is for you to judge: a lesion is a mark "
    "too. Finding nothing does not prove that it has no shortcut: only marks, the border, tone, sharpness and a given "
    "region are tested."
)
CHANGES = {
    "mark": "Adding this mark",
    "border": "The border of a '{towards}' image",
    "tone": "The brightness and colour of a '{towards}' image",
    "sharpness": "The sharpness of a '{towards}' image",
    "region": "What lies outside the region in a '{towards}' image",
}
CLOSE_UPS, CLOSE_UP_SIZE = 8, 96
COLUMNS = ("finding", "rank", "split", "image", "before", "after", "shift")


def sentence(finding: Mapping[str, Any]) -> str:
    change, source = CHANGES[finding["kind"]].format(towards=finding["towards"]), finding["from"]
    return (
        f"{change} turns {finding['changed']:.0%} of {f'{source!r} images' if source else 'the other images'} into "
        f"'{finding['towards']}'. The control turns {finding['control']:.0%}."
    )


def describe_audit(summary: Mapping[str, Any]) -> str:
    found = [each for each in summary["findings"] if each["level"] != "none"]
    lines = ["The classifier relies on:" if found else "None of the tests changes the classifier's predictions."]
    lines += [f"  {each['id']} ({each['level']}): {sentence(each)}" for each in found]
    if others := [each["id"] for each in summary["findings"] if each["level"] == "none"]:
        lines.append(f"Tested, with no effect beyond the control: {', '.join(others)}.")
    lines += [f"Not tested: {reason}" for reason in summary["untested"]]
    for worst in summary["groups"][:1]:
        lines.append(
            f"Lowest accuracy: {worst['accuracy']:.0%}, on {worst['images']} '{worst['true_class']}' images whose "
            f"{worst['column']} is '{worst['value']}'."
        )
    return "\n".join([*lines, CAVEAT])


def audit_page(audit: Audit, with_images: bool) -> str:
    pictures = {name: _pictures(finding) for name, finding in audit.findings.items() if with_images}
    return render_page(
        "audit.html", audit=audit.summary(), pictures=pictures, sentence=sentence, caveat=CAVEAT, levels=LEVELS
    )


def _pictures(finding: Finding) -> dict[str, Any]:
    contrast = finding.strongest.contrast
    examples = [
        {
            "donor": picture_uri(each.donor.numpy()),
            "image": picture_uri(each.host.numpy()),
            "changed": picture_uri(each.result.numpy()),
            "before": contrast.outputs.class_names(contrast.output)[each.host_class],
        }
        for each in finding.strongest.examples
    ]
    return {"examples": examples, "close_ups": finding.mark and picture_uri(close_ups(finding.mark))}


def close_ups(mark: Mark) -> np.ndarray:
    """The first training images that have the mark, side by side, each cut to a square around it."""
    examples, tiles = mark.examples[np.arange(min(CLOSE_UPS, len(mark.examples)))], []
    images = examples.cohort.images[examples.rows]
    for image, mask in zip(images.cpu().numpy(), enlarge(examples.masks, to_float(images)).cpu().numpy(), strict=True):
        low, high = np.quantile(np.argwhere(mask[0]), [0.03, 0.97], axis=0)
        side = int(np.clip(1.5 * (high - low).max(), max(image.shape[:2]) / 4, max(min(image.shape[:2]), 1)))
        top, left = np.clip((low + high - side) / 2, 0, np.subtract(image.shape[:2], side)).astype(int)
        tiles.append(
            fit_image(image[top : top + side, left : left + side], (CLOSE_UP_SIZE, CLOSE_UP_SIZE, 3), "stretch")
        )
    return image_grid([tiles])


def image_table(audit: Audit, splits: Sequence[Split]) -> str:
    """For each finding, the held-out images by how far their own class's log-odds fall without their own property."""
    names, text = [split.names() for split in splits], io.StringIO()
    table = csv.writer(text)
    table.writerow(COLUMNS)
    for name, finding in audit.findings.items():
        falls: dict[tuple[int, int], tuple[float, str, str]] = {}
        for measurement in finding.measurements:
            contrast, (places, before, after) = measurement.contrast, measurement.shifts
            classes, own = contrast.outputs.class_names(contrast.output), contrast.classes(before)
            for place, first, second, *pair in zip(
                places.tolist(), own, contrast.classes(after), before, after, strict=True
            ):
                start, end = replace(contrast, target=first).margin(np.array(pair))
                row = float(start - end), classes[first], classes.get(second, "")
                falls[tuple(place)] = max(row, falls.get(tuple(place), row))
        for rank, ((split, row_number), (fall, *both)) in enumerate(
            sorted(falls.items(), key=lambda item: -item[1][0]), 1
        ):
            cells = (splits[split].name, names[split][row_number], *both)
            table.writerow([name, rank, *map(as_text, cells), f"{fall:.3g}"])
    return text.getvalue()
