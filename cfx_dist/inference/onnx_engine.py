"""Runs an exported file on ONNX Runtime, whole or its classifier alone. Needs no torch."""

import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from cfx_dist.checksums import is_intact
from cfx_dist.classifiers.probes import Probe, as_probe, is_same_classifier, probe_images
from cfx_dist.classifiers.runtime import Device, choose_gpu, open_session, start_session, usable_cores
from cfx_dist.errors import DamagedFileError, UserError, first_line
from cfx_dist.inference.card import FORMAT_VERSION, INNER, INPUTS, METADATA_KEY, OUTPUTS, Card
from cfx_dist.inference.engine import Proposal, in_batches, sigmoid

Outsider = Callable[[np.ndarray], Any]

RESTORE = "Copy it again, or repeat the `cfx train` or `cfx export` command that wrote it."
PIXELS_PER_BATCH = {False: 2**17, True: 2**23}  # a CPU is fastest while a batch fits its cache


def read_model(content: bytes, name: str) -> tuple[Any, Card]:
    if not is_intact(content):
        raise DamagedFileError(name, RESTORE)
    foreign = "is damaged, or cfx-dist did not export it. Give the model.onnx of a generator's run. If it is one:"
    try:
        model = onnx.load_from_string(content)
        stored = json.loads({entry.key: entry.value for entry in model.metadata_props}[METADATA_KEY])
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"{name} was exported by a newer cfx-dist. Upgrade cfx-dist to run it.")
        return model, Card.model_validate(stored)
    except (DecodeError, KeyError, TypeError, ValueError):
        raise UserError(f"{name} {foreign} {RESTORE[0].lower()}{RESTORE[1:]}") from None


class OnnxEngine:
    def __init__(
        self, content: bytes, device: Device, outsider: Outsider | None, threads: int = 0, name: str = "The file"
    ) -> None:
        self.model, self.card = read_model(content, name)
        self.outsider, self.threads = outsider, threads
        self.outputs, self.clipping_limit = self.card.outputs, self.card.clipping_limit
        if self.card.classifier_inside and outsider is not None:
            raise UserError(
                f"{name} contains the classifier that it was trained against, and explains no other. Omit "
                "--classifier, or train a generator against that one."
            )
        if not self.card.classifier_inside and outsider is None:
            raise UserError(
                f"{name} does not contain its classifier. Pass the function that it was trained against: "
                "Explainer(model, classifier=function), or `cfx explain --classifier module:function`."
            )
        self.model.graph.output.extend(value for value in self.model.graph.value_info if value.name in INNER)
        self.gpu, self.cores = choose_gpu(device), threads or usable_cores()
        self.on_gpu = self.gpu is not None
        self.batch_size = min(max(PIXELS_PER_BATCH[self.on_gpu] // math.prod(self.card.shape[:2]), 1), 1024)
        if self.on_gpu:  # a power of two divides a chunk of files evenly
            self.batch_size = 1 << (self.batch_size.bit_length() - 1)
        try:
            self.whole = open_session(self.model.SerializeToString(), self.gpu, self.batch_size, threads)
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise UserError(f"ONNX Runtime cannot load {name}: {first_line(error)} {RESTORE}") from None
        self.probe: Probe | None = None
        if outsider is not None:
            self.probe = as_probe(self.outputs, self.judge(probe_images(self.card.shape)), self.card.classifier_returns)
            if not is_same_classifier(self.card.probe, self.probe):
                raise UserError(
                    f"The classifier that was given is not the one that {name} was trained against: its predictions "
                    "differ. Give that one, or train a generator against this one."
                )

    @cached_property
    def classifier(self) -> Any:
        part = onnx.utils.Extractor(self.model).extract_model(["image"], ["before_log_odds"])
        return open_session(part.SerializeToString(), self.gpu, self.batch_size, self.threads)

    @cached_property
    def on_one_core(self) -> Any:
        return start_session(self.model.SerializeToString(), None, 1)

    def propose(self, images: np.ndarray, target: np.ndarray, output: np.ndarray) -> Proposal:
        arrays = images, target, output
        if self.on_gpu or not self.card.classifier_inside or not 1 < self.cores <= len(images) // self.batch_size:
            return in_batches(partial(self._propose, self.whole), self.batch_size, *arrays)
        # Some operators use one thread only, so a batch for each core is faster than all cores on each batch.
        with ThreadPoolExecutor(self.cores) as pool:
            return in_batches(partial(self._propose, self.on_one_core), self.batch_size, *arrays, mapper=pool.map)

    def judge(self, images: np.ndarray) -> np.ndarray:
        if not self.card.classifier_inside:
            return in_batches(lambda batch: self._log_odds(self._ask_outsider(batch)), self.batch_size, images)
        return in_batches(lambda batch: self.classifier.run(INNER[:1], {"image": batch})[0], self.batch_size, images)

    def _propose(self, session: Any, *arrays: np.ndarray) -> Proposal:
        feeds = dict(zip(INPUTS, arrays, strict=True))
        if self.card.classifier_inside:
            return Proposal(*session.run([*OUTPUTS[:2], *INNER], feeds))
        before = self._ask_outsider(feeds["image"])
        names = [*OUTPUTS[:2], *INNER[2:]]
        counterfactuals, edits, goal, moved = session.run(names, feeds | {"before": before.astype("f4")})
        return Proposal(counterfactuals, edits, self._log_odds(before), self.judge(counterfactuals), goal, moved)

    def _ask_outsider(self, images: np.ndarray) -> np.ndarray:
        """Probabilities, or a regressor's values, in float64 [N, K]."""
        assert self.outsider is not None
        x = np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32) / 255 if images.ndim == 4 else images
        values = np.asarray(self.outsider(x), np.float64).reshape(len(images), -1)
        kind, count = self.outputs.kind, len(self.outputs.names)
        classes = kind == "softmax" or (kind == "binary" and values.shape[1] == 2)
        if kind != "regression" and self.card.classifier_returns == "logits":
            values = np.exp(values - np.logaddexp.reduce(values, 1, keepdims=True)) if classes else sigmoid(values)
        values = values[:, 1:] if classes and kind == "binary" else values
        if values.shape[1] != count:
            raise UserError(f"The classifier gave {values.shape[1]} outputs, and the file was trained for {count}.")
        return values

    def _log_odds(self, values: np.ndarray) -> np.ndarray:
        if self.outputs.kind != "regression":
            values = np.log(values.clip(min=1e-30)) - np.log((1 - values).clip(min=1e-16))
        return ((values - self.outputs.offsets) / self.outputs.units).astype(np.float32)
