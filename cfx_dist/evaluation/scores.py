"""From evidence to the contents of `scores.json`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cfx_dist.evaluation import metrics, published
from cfx_dist.evaluation.evidence import Evidence
from cfx_dist.evaluation.perception import Perception, UnavailableError
from cfx_dist.evaluation.verdict import VERDICTS, Circumstances, judge
from cfx_dist.inference.engine import apply_edit, pick, sigmoid

FORMAT_VERSION = 1
REALISM_IMAGES = 256
FOR_IMAGES = "it is defined for images, and the data is vectors"

Scores = dict[str, Any]


def flip_scores(evidence: Evidence) -> Scores:
    """What the verdict and a sweep's ranking need."""
    result = evidence.result
    directions: list[Scores] = []
    for source, name in evidence.sides.items():
        rows = evidence.source == source
        directions.append(
            {
                "from": name,
                "to": evidence.goes_to(source),
                "images": int(rows.sum()),
                "flipped": metrics.share(result.reached[rows]),
                "testable": int(evidence.testable[rows].sum()),
                "confirmed": metrics.share(evidence.confirmed[rows & evidence.testable]),
                "twin_agreement": {twin: metrics.share(ok[rows])["rate"] for twin, ok in evidence.twin_agrees.items()},
            }
        )
    worse = min((each["confirmed"] for each in directions if each["images"]), key=lambda confirmed: confirmed["rate"])
    images, counterfactuals = evidence.images, result.counterfactuals
    change = np.abs(metrics.as_float(counterfactuals) - metrics.as_float(images))
    return {
        "images": len(evidence.images),
        "flip_rate": float(result.reached.mean()),
        "flip_rate_one_pass": float((evidence.side(evidence.first.after) == evidence.wanted).mean()),
        "confirmed_flip_rate": worse["rate"],
        "confirmed_interval": [worse["low"], worse["high"]],
        "mean_edit": float(change.mean()),
        "l1": float(change.mean() * change[0].size),
        "edit_area": float((change.max(-1) > metrics.VISIBLE).mean()) if change.ndim == 4 else None,
        "newly_clipped": float(metrics.newly_clipped(images, counterfactuals).mean()) if change.ndim == 4 else None,
        "distance_to_real": _distance_to_real(evidence),
        "directions": directions,
    }


def full_scores(evidence: Evidence, perception: Perception, circumstances: Circumstances) -> Scores:
    """Every score of one output, and its verdict. A score that cannot be had is None, with a reason in `missing`."""
    graded, outputs = evidence.graded, evidence.outputs
    scores: Scores = {"output": "class" if outputs.kind == "softmax" else outputs.names[evidence.subject]}
    scores |= flip_scores(evidence)
    for suffix, achieved in (("", graded.searched), ("_one_pass", graded.one_pass)):
        scores[f"consistency_r2{suffix}"] = metrics.r_squared(graded.wanted, achieved)
        scores[f"consistency_loss{suffix}"] = float(np.square(achieved - graded.wanted).mean())

    few, some = slice(evidence.samples.costly), slice(evidence.samples.robustness)
    images, result = evidence.images, evidence.result
    optional: dict[str, Callable[[], float]] = {
        "survives_jpeg": lambda: _survival(evidence, metrics.through_jpeg(result.counterfactuals[some])),
        "survives_smoothing": lambda: _survival(
            evidence, apply_edit(images[some], metrics.smoothed(result.edits[some]))
        ),
        "cout": lambda: _cout(evidence, few),
        "lpips": lambda: perception.distance(images[few], result.counterfactuals[few]),
        "realism": lambda: _realism(evidence, perception, result.counterfactuals, evidence.wanted),
        "realism_of_real": lambda: _realism(evidence, perception, images, evidence.source),
        "reconstruction_agreement": lambda: _reconstruction_agreement(evidence, some),
    }
    missing = dict.fromkeys(("edit_area", "newly_clipped"), FOR_IMAGES) if images.ndim == 2 else {}
    for name, compute in optional.items():
        try:
            if images.ndim == 2:
                raise UnavailableError(FOR_IMAGES)
            scores[name] = compute()
        except UnavailableError as reason:
            scores[name], missing[name] = None, str(reason)
    if outputs.kind != "regression":
        scores["gain"] = float(published.gain(outputs, result).mean())
    if outputs.kind != "softmax" and len(outputs.names) > 1:
        drift = np.nan_to_num(np.abs(result.after - result.before), nan=1).mean(0).tolist()
        scores["drift"] = {name: drift[k] for k, name in enumerate(outputs.names) if k != evidence.subject}
    return scores | {"missing": missing} | judge(scores, circumstances)


def summarise(per_output: Sequence[Scores]) -> Scores:
    """The whole of `scores.json`. Its top level is the output that did worst."""
    worst = min(per_output, key=lambda scores: (VERDICTS.index(scores["verdict"]), scores["confirmed_flip_rate"]))
    return {"format_version": FORMAT_VERSION, **worst, "outputs": list(per_output)}


def _distance_to_real(evidence: Evidence) -> float | None:
    """The mean absolute difference between an image and a random real one of the side that it is sent to."""
    rng, images, distances = np.random.default_rng(0), evidence.images, []
    for wanted in np.intersect1d(evidence.wanted, evidence.source):
        rows = np.flatnonzero(evidence.wanted == wanted)
        partners = rng.choice(np.flatnonzero(evidence.source == wanted), len(rows))
        gaps = np.abs(metrics.as_float(images[rows]) - metrics.as_float(images[partners]))
        distances += gaps.reshape(len(rows), -1).mean(1).tolist()
    return float(np.mean(distances)) if distances else None


def _survival(evidence: Evidence, altered: np.ndarray) -> float:
    """`altered` are versions of the first counterfactuals."""
    reached, wanted = evidence.result.reached[: len(altered)], evidence.wanted[: len(altered)]
    if not reached.any():
        raise UnavailableError("no image flipped")
    return float((evidence.side(evidence.engine.judge(altered)) == wanted)[reached].mean())


def _cout(evidence: Evidence, rows: slice) -> float:
    def margin(images: np.ndarray) -> np.ndarray:
        p = np.nan_to_num(sigmoid(evidence.engine.judge(images)), nan=0.5)
        if evidence.outputs.kind == "softmax":
            return pick(p, evidence.wanted[rows]) - pick(p, evidence.source[rows])
        return (2 * p[:, evidence.subject] - 1) * (2 * evidence.wanted[rows] - 1)

    return metrics.cout(evidence.images[rows], evidence.result.counterfactuals[rows], margin)


def _realism(evidence: Evidence, perception: Perception, images: np.ndarray, sides: np.ndarray) -> float:
    """The distance from the first half of `images` to real images of the second half that are on the same side."""
    half, distances = min(len(images) // 2, REALISM_IMAGES), []
    ours, real = perception.features(images[:half]), perception.features(evidence.images[half : 2 * half])
    for answer in evidence.sides:
        first, second = ours[sides[:half] == answer], real[evidence.source[half : 2 * half] == answer]
        if min(len(first), len(second)) >= 10:
            distances.append(metrics.kernel_distance(first, second))
    if not distances:
        raise UnavailableError("it needs 20 held-out images on a side")
    return float(np.mean(distances))


def _reconstruction_agreement(evidence: Evidence, rows: slice) -> float:
    generator = evidence.engine.generator

    def answers(x: Any) -> Any:
        if (rebuilt := generator.reconstruct(x)) is None:
            raise UnavailableError("this method has no autoencoder")
        return generator.classifier(rebuilt.clamp(0, 1))

    return float((evidence.side(evidence.engine.run(answers, evidence.images[rows])) == evidence.source[rows]).mean())
