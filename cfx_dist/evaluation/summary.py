"""Scores in words and as text tables. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

VERDICT_SUBJECT = "the counterfactuals"
NOT_THE_CLASSIFIER = "The verdict is not on the classifier. Whether it relies on the right things is for you to judge."


@dataclass(frozen=True)
class Measure:
    key: str
    title: str
    style: str
    meaning: str

    def show(self, scores: Mapping[str, Any]) -> str:
        value = scores.get(self.key)
        return "missing" if value is None else format(value, self.style)


# fmt: off
MEASURES = [
    Measure("flip_rate", "Flipped", ".1%", "The classifier gave the other answer for the redrawn image."),
    Measure("confirmed_flip_rate", "Confirmed", ".1%", "Two independent networks did too. The worse direction counts."),
    Measure("mean_edit", "Mean edit", ".3f", "The average change of a value. For a pixel, black to white is 1."),
    Measure("edit_area", "Area edited", ".0%", "The share of pixels that changed by more than ten grey levels."),
    Measure("newly_clipped", "Newly clipped", ".2%", "The share of pixels that the edit took to black or white."),
    Measure("consistency_r2", "Consistency R²", ".3f", "How exactly a requested probability is met; 1 is perfect."),
    Measure("consistency_r2_one_pass", "R², one pass", ".2f", "The same without adjusting the edit's strength."),
    Measure("survives_jpeg", "Survives JPEG", ".0%", "Flips that hold after ordinary compression."),
    Measure("survives_smoothing", "Survives smoothing", ".0%", "Flips that hold when the edit is blurred."),
    Measure("cout", "COUT", ".2f", "From -1 to 1: high when a few pixels carry the whole change."),
    Measure("lpips", "LPIPS", ".3f", "How different the redrawn image looks (VGG); 0 is identical."),
    Measure("realism", "Distance from real", ".3f", "How unlike real images they look to a pretrained network."),
    Measure("realism_of_real", "The same for real images", ".3f", "What real images score on the line above."),
    Measure("reconstruction_agreement", "Autoencoder keeps the answer", ".0%",
            "Low when the classifier relies on detail that the generator cannot draw."),
]
# fmt: on
COMPARED = [measure for measure in MEASURES if measure.key not in ("realism_of_real", "reconstruction_agreement")]
HEADLINES = [
    measure
    for measure in MEASURES
    if measure.key.startswith(("flip_rate", "confirmed_flip_rate", "mean_edit", "newly_clipped", "consistency_r2"))
]


def published_rows(table: Mapping[str, Mapping[str, Any]]) -> dict[str, list[str]]:
    """The papers' own scores: a row for each, with a cell for each method of `table`."""
    rows: dict[str, list[str]] = {}
    for column, scores in enumerate(table.values()):
        for paper, source in (("thesis", "Martinsson"), ("slides", "Guyomard et al.")):
            for key, value in scores.get(paper, {}).items():
                title = f"{key.replace('_', ' ').replace('r2', 'R²')} ({source})"
                cell = f"{value['mean']:.3g} ± {value['std']:.2g}" if isinstance(value, dict) else f"{value:.6g}"
                rows.setdefault(title[0].upper() + title[1:], [""] * len(table))[column] = cell
    return rows


def describe(scores: Mapping[str, Any]) -> str:
    """What a finished run prints."""
    if "verdict" not in scores:
        shown = {key: value for key, value in scores.items() if isinstance(value, float)}
        return "\n".join(f"Held-out {key.replace('_', ' ')}: {value:.4g}" for key, value in shown.items())
    lines = []
    for output in scores["outputs"]:
        subject = f" for {output['output']}" if len(scores["outputs"]) > 1 else ""
        lines += [
            f"Verdict on {VERDICT_SUBJECT}{subject}: {output['verdict']}",
            *(f"  {line}" for line in output["reasons"] + output["advice"]),
        ]
        lines.append("  " + " | ".join(f"{measure.title} {measure.show(output)}" for measure in HEADLINES))
    return "\n".join([*lines, NOT_THE_CLASSIFIER])


def comparison_table(table: Mapping[str, Mapping[str, Any]]) -> str:
    """Markdown, aligned so that it also reads as plain text."""
    rows = [["Method", f"Verdict on {VERDICT_SUBJECT}", *(measure.title for measure in HEADLINES)]]
    rows += [[name, scores["verdict"], *(m.show(scores) for m in HEADLINES)] for name, scores in table.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
