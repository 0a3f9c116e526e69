"""`report.html`: one file that works offline. It names images by number, and holds no path."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from cfx_dist.config.recipes import flatten
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.data.images import encode_image
from cfx_dist.evaluation import figures, paper_figures
from cfx_dist.evaluation.evidence import Evidence
from cfx_dist.evaluation.scores import Scores
from cfx_dist.evaluation.summary import COMPARED, MEASURES, VERDICT_SUBJECT, published_rows
from cfx_dist.inference.engine import pick, to_value
from cfx_dist.inference.pictures import difference_map, sheet
from cfx_dist.storage import Location

EXAMPLES, FAILURES, SLIDERS = 6, 4, 4
STOPS = np.linspace(0, 1, 11).clip(0.02, 0.98)


class Report:
    """Takes each output's pictures as it is scored, so that its evidence need not be kept."""

    def __init__(self, settings: GeneratorSettings) -> None:
        self.settings, self.student = settings, False
        self.sections: list[dict[str, Any]] = []
        self.planes: dict[str, bytes | None] = {}

    def add(self, scores: Scores, evidence: Evidence, method: str = "") -> None:
        self.student = not evidence.engine.generator.classifier.network.differentiable
        self.sections.append(_section(scores, evidence, self.settings.report_images, "thesis" in scores))
        self.add_plane(scores, evidence, method)

    def add_plane(self, scores: Scores, evidence: Evidence, method: str) -> None:
        """The latent plot alone, for a method that is only compared."""
        if self.settings.report_images and method not in self.planes:
            self.planes[method] = paper_figures.latent_plane(evidence)

    def write(
        self,
        file: Location,
        scores: Scores,
        history: Sequence[Mapping[str, float]],
        comparison: Mapping[str, Scores] | None = None,
    ) -> None:
        loader = PackageLoader("cfx_dist.evaluation")
        template = Environment(loader=loader, autoescape=True, undefined=StrictUndefined).get_template("report.html")
        values = flatten(self.settings.without_paths()).items()
        page = template.render(
            scores=scores,
            sections=self.sections,
            measures=MEASURES,
            compared=COMPARED,
            subject=VERDICT_SUBJECT,
            comparison=comparison if comparison and len(comparison) > 1 else None,
            curves=[(name, _inline(png)) for name, png in figures.training_curves(history)],
            planes={name: _inline(png) for name, png in self.planes.items() if png},
            published=published_rows(comparison or {"": scores}),
            settings={key: value for key, value in values if value is not None and key not in RunSettings.OPERATIONAL},
            student=self.student,
        )
        file.write(page)


def _inline(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _picture(image: np.ndarray) -> str:
    return _inline(encode_image(image, "png"))


def _section(scores: Scores, evidence: Evidence, with_images: bool, of_thesis: bool) -> dict[str, Any]:
    graded = evidence.graded
    section = {
        "scores": scores,
        "chart": _inline(figures.target_against_achieved(graded.wanted, graded.one_pass, graded.searched)),
        "pictures": with_images and evidence.images.ndim == 4,
    }
    if with_images and evidence.images.ndim == 2:
        rows = _in_turn(evidence, np.ones_like(evidence.confirmed), SLIDERS)
        section["densities"] = [_inline(paper_figures.density_traversal(evidence, row)) for row in rows]
    if not section["pictures"]:
        return section
    # One colour scale for the whole section, so that its maps can be compared.
    full = max(float(np.quantile(np.abs(np.nan_to_num(evidence.result.edits[:200])).max((1, 2, 3)), 0.5)), 0.02)
    failed = ~evidence.result.reached | (evidence.testable & ~evidence.confirmed)
    return section | {
        "full": round(255 * full),
        "sliders": [
            _slider(evidence, row, full) for row in _in_turn(evidence, np.ones_like(evidence.confirmed), SLIDERS)
        ],
        "means": [_mean(evidence, source) for source in evidence.sides if (evidence.source == source).any()],
        "extremes": _extremes(evidence) if of_thesis else None,
        "successes": [_example(evidence, row, full) for row in _in_turn(evidence, evidence.confirmed, EXAMPLES)],
        "failures": [_example(evidence, row, full) for row in _in_turn(evidence, failed, FAILURES)],
        "failure_count": int(failed.sum()),
    }


def _in_turn(evidence: Evidence, eligible: np.ndarray, count: int) -> list[int]:
    """The first eligible rows, taken from each starting side in turn."""
    sides = [np.flatnonzero(eligible & (evidence.source == source))[:count] for source in evidence.sides]
    return [int(rows[turn]) for turn in range(count) for rows in sides if turn < len(rows)][:count]


def _value(evidence: Evidence, value: float) -> str:
    return f"{value:.3g}" if evidence.outputs.kind == "regression" else f"{value:.0%}"


def _subject(evidence: Evidence, row: int) -> str:
    output, outputs = evidence.result.output[row], evidence.outputs
    return outputs.side_name(output, True) if outputs.kind == "binary" else outputs.names[output]


def _example(evidence: Evidence, row: int, full: float) -> dict[str, str]:
    result = evidence.result
    outcome = "confirmed" if evidence.confirmed[row] else "flipped, not confirmed"
    if not result.reached[row] or not evidence.testable[row]:
        outcome = "flipped" if result.reached[row] else "did not flip"
    return {
        "id": f"Image {row + 1}",
        "subject": _subject(evidence, row),
        "outcome": outcome,
        "before": _value(evidence, result.before[row, result.output[row]]),
        "after": _value(evidence, result.after[row, result.output[row]]),
        "image": _picture(evidence.images[row]),
        "counterfactual": _picture(result.counterfactuals[row]),
        "difference": _picture(difference_map(result.edits[row], full)),
    }


def _slider(evidence: Evidence, row: int, full: float) -> dict[str, Any]:
    _, result = evidence.ask(np.full(len(STOPS), row), STOPS)
    log_odds = np.log(STOPS / (1 - STOPS))[:, None].repeat(len(evidence.outputs.names), 1)
    asked, answers = pick(to_value(evidence.outputs, log_odds), result.output), pick(result.after, result.output)
    frames = [
        {
            "asked": _value(evidence, asked[stop]),
            "answer": _value(evidence, answers[stop]) + ("" if result.reached[stop] else " (not reached)"),
            "counterfactual": _picture(result.counterfactuals[stop]),
            "difference": _picture(difference_map(result.edits[stop], full)),
        }
        for stop in range(len(STOPS))
    ]
    start = len(STOPS) - 1 if evidence.first.goal[row] > 0 else 0
    return _example(evidence, row, full) | {"frames": frames, "start": start}


def _extremes(evidence: Evidence) -> str:
    return _picture(sheet([paper_figures.extremes(evidence.engine, evidence.images, evidence.result.output)]))


def _mean(evidence: Evidence, source: int) -> dict[str, str]:
    """The mean edit of one direction, laid over the mean of its images."""
    rows = evidence.source == source
    edit, backdrop = np.nan_to_num(evidence.result.edits[rows]).mean(0), evidence.images[rows].mean((0, 3))[..., None]
    colours = difference_map(edit, max(float(np.abs(edit).max()), 1e-6))
    return {
        "title": f"{evidence.sides[source]} → {evidence.goes_to(source)}",
        "picture": _picture((colours * (0.55 + 0.45 * backdrop / 255)).astype(np.uint8)),
    }
