"""Runs the classifier on real images before training, and stops with the likely cause when it is misread."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from cfx_dist import console
from cfx_dist.classifiers.classifier import Classifier
from cfx_dist.config.classifier import ClassifierSettings, Outputs
from cfx_dist.data.augment import to_float
from cfx_dist.data.loaders import Batch
from cfx_dist.data.manifest import Manifest
from cfx_dist.errors import UserError

LEAST_IMAGES = 256
LEAST_OF_A_CLASS = 10
_PREPROCESSING = "it expects other input: check classifier.pixel_range, .mean, .std and .size"


def check_classifier(
    classifier: Classifier, settings: ClassifierSettings, manifest: Manifest, batches: Iterable[Batch]
) -> None:
    """Reads `batches` until every explained answer has come up, which for a rare finding takes many."""
    answers, labels = [], []
    for batch in batches:
        x = to_float(batch.images)
        with torch.no_grad():
            answers.append(classifier(x))
        labels.append(batch.labels)
        if sum(map(len, answers)) >= LEAST_IMAGES and not _missing_answer(classifier.outputs, torch.cat(answers)):
            break
    log_odds = torch.cat(answers)
    check_answers(classifier, log_odds)
    _check_function(classifier, x[:16], answers[-1][:16])
    _check_labels(classifier.outputs, settings, manifest, log_odds.cpu().numpy(), torch.cat(labels).cpu().numpy())


def check_answers(classifier: Classifier, log_odds: Tensor) -> None:
    if not log_odds.isfinite().all():
        raise UserError(f"The classifier's output is not finite for some training images. Perhaps {_PREPROCESSING}.")
    if missing := _missing_answer(classifier.outputs, log_odds):
        output, answer = missing
        values = classifier.readout.to_value(log_odds)[:, output]
        fix = "set its operating point with classifier.threshold (a rare finding's may be 0.08)"
        if classifier.outputs.kind == "softmax":
            fix = "choose classes that occur, with classifier.outputs"
        raise UserError(
            f"The classifier never answers '{answer}' on {len(values):,} training images: that output stays between "
            f"{values.min():.3g} and {values.max():.3g}. Either {fix}, or {_PREPROCESSING}."
        )


def _missing_answer(outputs: Outputs, log_odds: Tensor) -> tuple[int, str] | None:
    for output in outputs.explained:
        if outputs.kind == "softmax":
            if not (log_odds.argmax(1) == output).any():
                return output, outputs.names[output]
        elif len(seen := (log_odds[:, output] > 0).unique()) < 2:
            return output, outputs.side_name(output, not seen.item())
    return None


def _check_function(classifier: Classifier, x: Tensor, answers: Tensor) -> None:
    with torch.no_grad():
        again = classifier(x[:3])
    if not torch.allclose(again, answers[:3], atol=0.02, rtol=0.02, equal_nan=True):
        raise UserError(
            "The classifier answers differently for the same image in another batch, so it was probably saved in "
            "training mode, with dropout or batch statistics on. Call `model.eval()` and export it again."
        )
    if not classifier.network.differentiable:
        return
    x = x.clone().requires_grad_()
    with torch.enable_grad():
        total = classifier(x)[:, classifier.outputs.explained].square().sum()
        (gradient,) = torch.autograd.grad(total, x, allow_unused=True) if total.requires_grad else (None,)
    if gradient is None or not gradient.isfinite().all() or not gradient.any():
        raise UserError(
            f"The classifier's gradient is {'missing' if gradient is None or not gradient.any() else 'not finite'}: "
            "look for detach, no_grad, rounding or a square root of 0 in it. Or hand it over as a plain function of "
            "numpy images (classifier=module:function), and a student network will supply the gradient."
        )


def _check_labels(
    outputs: Outputs, settings: ClassifierSettings, manifest: Manifest, log_odds: np.ndarray, labels: np.ndarray
) -> None:
    """Compare each output with the packed label of its name, by the area under the ROC curve."""
    if not settings.check_accuracy:
        return
    truths: dict[str, np.ndarray] = {}
    for label, values in zip(manifest.labels, labels.T, strict=True):
        unknown = np.where(np.isnan(values), np.nan, 0)
        if label.kind == "classes":
            truths |= {name: unknown + (values == number) for number, name in enumerate(label.classes)}
        elif not np.isnan(values).all():
            truths[label.name] = unknown + (values > (np.nanmedian(values) if label.kind == "value" else 0.5))
    if outputs.kind == "softmax" and len(matched := [x for x in manifest.labels if x.name in outputs.names]) > 1:
        raise UserError(
            f"classifier.kind=softmax, but {matched[0].name} and {matched[1].name} are independent labels in the "
            "data. Set classifier.kind=labels."
        )
    areas = []
    for output in outputs.explained:
        truth = truths.get(outputs.names[output], np.full(len(labels), np.nan))
        known = ~np.isnan(truth)
        positives, negatives = (truth == 1).sum(), (truth == 0).sum()
        if min(positives, negatives) >= LEAST_OF_A_CLASS:
            ranks = rankdata(log_odds[known, output])[truth[known] == 1]
            area = (ranks.mean() - (positives + 1) / 2) / negatives
            areas.append(max(area, 1 - area) if outputs.kind == "binary" else area)
    if areas and np.mean(areas) < 0.6:
        raise UserError(
            f"The classifier is at chance on the packed labels (area under the ROC curve {np.mean(areas):.2f}). "
            f"Probably {_PREPROCESSING}, or classifier.names is in another order. If it was trained for another "
            "task than these labels, set classifier.check_accuracy=false."
        )
    if areas:
        console.say(f"The classifier agrees with the packed labels: area under the ROC curve {np.mean(areas):.2f}.")
