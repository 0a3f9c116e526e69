"""The end of a `repair` run: its weights, a new audit, its report, and `classifier.onnx`."""

import torch

from cfx_dist.auditing.audit import run_audit
from cfx_dist.auditing.presentation import audit_record
from cfx_dist.classifiers.formats import CLASSIFIER_COPY
from cfx_dist.config.methods import RepairSettings
from cfx_dist.data.transforms import to_float
from cfx_dist.evaluation.html import render_page
from cfx_dist.evaluation.scores import Scores
from cfx_dist.repairing.finetuning import Repair
from cfx_dist.repairing.outcome import accuracies, judge
from cfx_dist.runs.context import RunContext
from cfx_dist.runs.directory import REPORT
from cfx_dist.runs.stages import audit_settings

EXPORT_CHECK_IMAGES = 8


def score_repair(ctx: RunContext, repair: Repair) -> Scores:
    """Also writes the weights and the report."""
    (ctx.out / RepairSettings.WEIGHTS).write(repair.copy.weights_file())
    audit = run_audit(repair.copy.classifier, audit_settings(ctx), ctx.env.device, ctx.task.precision, repair.audit)
    named, summary, scores = [each["id"] for each in repair.findings], audit.summary(), accuracies(repair, ctx.test)
    scores = judge(named, summary, scores) | {"repaired": named} | summary | scores
    record = audit_record(audit, repair.settings.report_images)
    (ctx.out / REPORT).write(render_page("repair.html", audit=record, scores=scores))
    return scores


@torch.no_grad()
def export_repair(ctx: RunContext, repair: Repair) -> None:
    if content := repair.copy.onnx_file(to_float(ctx.test.first(EXPORT_CHECK_IMAGES).images)):
        (ctx.out / CLASSIFIER_COPY).write(content)
