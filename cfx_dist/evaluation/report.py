"""`report.html`: one file that works offline. It names images by number, and holds no path."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cfx_dist.classifiers.outputs import take
from cfx_dist.config.base import flatten
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.evaluation import figures
from cfx_dist.evaluation.html import data_uri, picture_uri, render_page
from cfx_dist.evaluation.results import EvalResults
from cfx_dist.evaluation.scores import Scores
from cfx_dist.evaluation.text import COMPARED, METRIC_TABLE, VERDICT_SUBJECT
from cfx_dist.evaluation.verdict import ARTEFACTS
from cfx_dist.inference.visualize import difference_map

EXAMPLES, FAILURES, SLIDERS = 6, 4, 4
STOPS = np.linspace(0, 1, 11).clip(0.02, 0.98)


class Report:
    """Takes each output's pictures as it is scored, so that its results need not be kept."""

    def __init__(self, settings: GeneratorSettings, audit: Mapping[str, Any] | None = None) -> None:
        self.settings, self.student = settings, False
        self.audit = {**audit, "pictures": {}} if audit and not settings.report_images else audit
        self.sections: list[dict[str, Any]] = []

    def add(self, scores: Scores, results: EvalResults) -> None:
        self.student = not results.engine.generator.classifier.network.differentiable
        self.sections.append(_section(scores, results, self.settings.report_images))

    def render(self, table: Mapping[str, Scores], history: Sequence[Mapping[str, float]], **more: Any) -> str:
        """`table` holds each method's scores, with the one that was added first. `more` is for the template."""
        values = flatten(self.settings.without_paths()).items()
        return render_page(
            "report.html",
            **more,
            audit=self.audit,
            scores=next(iter(table.values())),
            sections=self.sections,
            measures=METRIC_TABLE,
            compared=COMPARED,
            subject=VERDICT_SUBJECT,
            comparison=table if len(table) > 1 else None,
            curves=[(name, data_uri(png)) for name, png in figures.training_curves(history)],
            settings={key: value for key, value in values if value is not None and key not in RunSettings.OPERATIONAL},
            student=self.student,
        )


def _section(scores: Scores, results: EvalResults, with_images: bool) -> dict[str, Any]:
    section = {
        "scores": scores,
        "chart": data_uri(figures.target_against_achieved(*results.calibration)),
        "pictures": with_images and results.images.ndim == 4,
    }
    if not section["pictures"]:
        return section
    # One colour scale for the whole section, so that its maps can be compared.
    full = max(float(np.quantile(np.abs(np.nan_to_num(results.result.edits[:200])).max((1, 2, 3)), 0.5)), 0.02)
    failed = ~results.result.reached | results.has_artefact | (results.testable & ~results.confirmed)
    return section | {
        "full": round(255 * full),
        "sliders": [_slider(results, row, full) for row in example_rows(results, SLIDERS)],
        "means": [_mean(results, source) for source in results.class_names if (results.source == source).any()],
        "successes": [_example(results, row, full) for row in example_rows(results, EXAMPLES, results.confirmed)],
        "failures": [_example(results, row, full) for row in example_rows(results, FAILURES, failed)],
        "failure_count": int(failed.sum()),
    }


def example_rows(results: EvalResults, count: int, eligible: np.ndarray | bool = True) -> list[int]:
    """The first eligible rows, taken from each source class in turn."""
    classes = [np.flatnonzero(eligible & (results.source == source))[:count] for source in results.class_names]
    return [int(rows[turn]) for turn in range(count) for rows in classes if turn < len(rows)][:count]


def _value(results: EvalResults, value: float) -> str:
    return f"{value:.3g}" if results.outputs.kind == "regression" else f"{value:.0%}"


def _subject(results: EvalResults, row: int) -> str:
    output, outputs = results.result.output[row], results.outputs
    return outputs.class_name(output, True) if outputs.kind == "binary" else outputs.names[output]


def _example(results: EvalResults, row: int, full: float) -> dict[str, str]:
    result = results.result
    outcome = "confirmed" if results.confirmed[row] else "flipped, not confirmed"
    if found := [ARTEFACTS[name] for name, failed in results.artefacts.items() if failed[row]]:
        outcome = f"flipped, but {' and '.join(found)}"
    if not result.reached[row] or not (results.testable[row] or found):
        outcome = "flipped" if result.reached[row] else "did not flip"
    return {
        "id": f"Image {row + 1}",
        "subject": _subject(results, row),
        "outcome": outcome,
        "before": _value(results, result.before[row, result.output[row]]),
        "after": _value(results, result.after[row, result.output[row]]),
        "image": picture_uri(results.images[row]),
        "counterfactual": picture_uri(result.counterfactuals[row]),
        "difference": picture_uri(difference_map(result.edits[row], full)),
    }


def _slider(results: EvalResults, row: int, full: float) -> dict[str, Any]:
    result = results.explain(np.full(len(STOPS), row), STOPS)
    asked, achieved = result.target, take(result.after, result.output)
    frames = [
        {
            "asked": _value(results, asked[stop]),
            "answer": _value(results, achieved[stop]) + ("" if result.reached[stop] else " (not reached)"),
            "counterfactual": picture_uri(result.counterfactuals[stop]),
            "difference": picture_uri(difference_map(result.edits[stop], full)),
        }
        for stop in range(len(STOPS))
    ]
    start = len(STOPS) - 1 if results.result.one_pass.goal[row] > 0 else 0
    return _example(results, row, full) | {"frames": frames, "start": start}


def _mean(results: EvalResults, source: int) -> dict[str, str]:
    """The mean edit of one direction, laid over the mean of its images."""
    rows = results.source == source
    edit, backdrop = np.nan_to_num(results.result.edits[rows]).mean(0), results.images[rows].mean((0, 3))[..., None]
    colours = difference_map(edit, max(float(np.abs(edit).max()), 1e-6))
    return {
        "title": f"{results.class_names[source]} → {results.target_name(source)}",
        "picture": picture_uri((colours * (0.55 + 0.45 * backdrop / 255)).astype(np.uint8)),
    }
