"""What the strength search needs from a generator, whether it runs on ONNX Runtime or on torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, Protocol, TypeVar

import numpy as np

from cfx_dist.config.classifier import Outputs

Rows = TypeVar("Rows")


@dataclass
class Proposal:
    """One pass of a generator. `before`, `after` [N, K] and `goal` [N] are log-odds; `output` [N] is the one moved."""

    counterfactuals: np.ndarray
    edits: np.ndarray
    before: np.ndarray
    after: np.ndarray
    goal: np.ndarray
    output: np.ndarray

    def out_of_time(self) -> np.ndarray:
        """The images for which a search was cut short."""
        return np.zeros(len(self.output), bool)


class Engine(Protocol):
    outputs: Outputs
    clipping_limit: float

    def propose(self, images: np.ndarray, target: np.ndarray, output: np.ndarray) -> Proposal:
        """`target` and `output` are as the ONNX file takes them; a target of NaN is a flip."""

    def judge(self, images: np.ndarray) -> np.ndarray:
        """The classifier's log-odds [N, K]."""


def in_batches(
    work: Callable[..., Rows], size: int, *arrays: np.ndarray, mapper: Callable[..., Iterable[Any]] = map
) -> Rows:
    """`work` on slices of `arrays`, joined. It returns an array, or a dataclass of arrays."""
    if len(arrays[0]) <= size:
        return work(*arrays)
    starts = range(0, len(arrays[0]), size)
    parts = list(mapper(work, *([array[start : start + size] for start in starts] for array in arrays)))
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)  # type: ignore[return-value]
    return type(parts[0])(*(np.concatenate([getattr(p, field.name) for p in parts]) for field in fields(parts[0])))


def pick(values: np.ndarray, output: np.ndarray) -> np.ndarray:
    """From [N, K], each row's `output`."""
    return values[np.arange(len(values)), output]


def sigmoid(t: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-t))


def to_value(outputs: Outputs, log_odds: np.ndarray) -> np.ndarray:
    """Log-odds [N, K] as probabilities, or as a regressor's values."""
    scores = log_odds * np.array(outputs.units, np.float32) + np.array(outputs.offsets, np.float32)
    return scores if outputs.kind == "regression" else sigmoid(scores)


def side(outputs: Outputs, log_odds: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Each image's answer: a softmax's class, or 0 or 1 for the side of `output`. It is -1 if not finite."""
    answer = log_odds.argmax(1) if outputs.kind == "softmax" else pick(log_odds, output) > 0
    return np.where(np.isfinite(log_odds).all(1), answer, -1)


def wanted_side(outputs: Outputs, goal: np.ndarray, output: np.ndarray) -> np.ndarray:
    return output if outputs.kind == "softmax" else (goal > 0).astype(int)


def apply_edit(images: np.ndarray, edits: np.ndarray) -> np.ndarray:
    """8-bit images with float edits added, rounded as the ONNX file rounds them. Vectors are plain sums."""
    if images.dtype != np.uint8:
        return images + edits
    return np.rint(images + 255 * np.nan_to_num(edits)).clip(0, 255).astype(np.uint8)
