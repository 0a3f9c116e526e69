"""Runs a generator on held-out images, and keeps what the scores and the report are made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn

from cfx_dist.config.classifier import Outputs
from cfx_dist.inference.engine import pick, side, sigmoid, to_value
from cfx_dist.inference.graph import TorchEngine
from cfx_dist.inference.search import Result, refine


@dataclass(frozen=True)
class SampleSizes:
    """The most images for each score that is no part of the verdict. The verdict's own scores take all of them."""

    graded: int = 500  # consistency, which is a strength search for each
    robustness: int | None = None  # JPEG, smoothing and reconstruction, which are one pass each
    costly: int = 128  # COUT and LPIPS


FULL_SAMPLES, REDUCED_SAMPLES = SampleSizes(), SampleSizes(graded=150, robustness=200, costly=48)


def subjects(outputs: Outputs) -> list[int]:
    """The outputs that get a verdict of their own. A softmax's classes share one."""
    return outputs.explained[:1] if outputs.kind == "softmax" else outputs.explained


@dataclass(frozen=True)
class Graded:
    """Answers to targets of uniform probability, as probabilities that have the threshold at 0.5."""

    wanted: np.ndarray
    one_pass: np.ndarray
    searched: np.ndarray


class Evidence:
    """Flips of one output. Every array has a row for each of `images`."""

    def __init__(
        self,
        engine: TorchEngine,
        twins: Mapping[str, nn.Module],
        images: np.ndarray,
        subject: int,
        samples: SampleSizes = FULL_SAMPLES,
    ) -> None:
        self.samples = samples
        self.engine, self.outputs, self.images, self.subject = engine, engine.outputs, images, subject
        self.output, flip = np.full(len(images), subject), np.full(len(images), np.nan, np.float32)
        self.first = engine.propose(images, flip, self.output)
        self.result: Result = refine(engine, images, flip, self.first)
        self.source, self.wanted = self.side(self.first.before), self.result.wanted
        before = {name: self.side(engine.run(twin, images)) for name, twin in twins.items()}
        self.twin_agrees = {name: predicted == self.source for name, predicted in before.items()}
        # A twin that predicts the target class for the real image can say nothing of the edit.
        self.testable = np.all([predicted != self.wanted for predicted in before.values()], 0)
        self.confirmed = self.result.reached & self.testable
        for twin in twins.values():
            self.confirmed &= self.side(engine.run(twin, self.result.counterfactuals)) == self.wanted

    def side(self, log_odds: np.ndarray) -> np.ndarray:
        return side(self.outputs, log_odds, self.output[: len(log_odds)])

    @property
    def sides(self) -> dict[int, str]:
        """Each answer that an image may start from, and its name."""
        if self.outputs.kind == "softmax":
            return {index: self.outputs.names[index] for index in self.outputs.explained}
        return {up: self.outputs.side_name(self.subject, bool(up)) for up in (0, 1)}

    def goes_to(self, source: int) -> str:
        return "the runner-up" if self.outputs.kind == "softmax" else self.sides[1 - source]

    def ask(self, rows: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, Result]:
        """The single pass's log-odds and the searched result, for probabilities that have the threshold at 0.5."""
        output, images = self.result.output[rows], self.images[rows]
        log_odds = np.log(probabilities / (1 - probabilities))[:, None].repeat(len(self.outputs.names), 1)
        target = pick(to_value(self.outputs, log_odds), output).astype(np.float32)
        first = self.engine.propose(images, target, output)
        return first.after, refine(self.engine, images, target, first)

    @cached_property
    def graded(self) -> Graded:
        rows = np.arange(min(len(self.images), self.samples.graded))
        wanted = np.random.default_rng(0).uniform(0.02, 0.98, len(rows))
        one_pass, result = self.ask(rows, wanted)
        answers = (pick(t, result.output) for t in (one_pass, self.engine.judge(result.counterfactuals)))
        # An answer that is not finite counts as the worst one possible.
        return Graded(wanted, *(np.where(np.isfinite(t), sigmoid(t), wanted < 0.5) for t in answers))
