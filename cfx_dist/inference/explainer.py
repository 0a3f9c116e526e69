"""The Python interface to an exported generator. It imports neither torch nor Ray."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from cfx_dist.classifiers.functions import import_classifier
from cfx_dist.classifiers.runtime import Device
from cfx_dist.data.fitting import fit_images
from cfx_dist.errors import UserError, suggest
from cfx_dist.inference.engine import pick, side, to_value
from cfx_dist.inference.onnx_engine import OnnxEngine, Outsider
from cfx_dist.inference.search import TRIES, Result, refine
from cfx_dist.storage import Location

ONNX, SEARCH = "model.onnx", "search.safetensors"

Target = str | float | Sequence[float] | np.ndarray


class Explainer:
    """`model` is a `model.onnx`, or the run that holds one.

    `classifier` is needed only when the file could not take the classifier in: the same function of float32
    [N, C, H, W] images that the generator was trained against, or its `module:function`. `threads`
    of 0 uses every core.
    A run of `prototype-search` is taken too. It needs torch, and `search_seconds` bounds its time for one batch.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Location,
        classifier: Outsider | str | None = None,
        device: Device = "auto",
        threads: int = 0,
        search_seconds: float | None = None,
    ) -> None:
        file = model_file(model)
        self.engine: Any
        if file.suffix == ".safetensors":
            from cfx_dist.inference.searching import StoredSearch

            self.engine = StoredSearch(file, classifier, device, search_seconds)
        elif search_seconds:
            raise UserError(f"search_seconds is for a `prototype-search` run, and {file} is a generator. Omit it.")
        else:
            function = import_classifier(classifier) if isinstance(classifier, str) else classifier
            self.engine = OnnxEngine(file.read(), device, function, threads, str(file))
        self.card = self.engine.card
        self.outputs = self.card.outputs

    def predict(self, images: Any) -> np.ndarray:
        """The classifier's probabilities, or a regressor's values: [N, K]."""
        return to_value(self.outputs, self.engine.judge(self.fitted(images)))

    def explain(
        self, images: Any, target: Target = "flip", output: str | int | None = None, search: bool = True
    ) -> Result:
        """Redraw `images` as the classifier would need them to be to give the answer `target`.

        `images` are uint8 [N, H, W, C] or [N, H, W], or a list of arrays or PIL images, and are fitted as in packing.
        `target` is "flip", a class name, a probability (a regressor's value), or one probability for each image.
        `output` names the label or class to move, where there are several. `search=False` keeps the single pass.
        """
        images = self.fitted(images)
        asked, moved, accepted = self.request(images, target, output)
        first = self.engine.propose(images, asked, moved)
        return refine(self.engine, images, accepted, first, TRIES if search else 1)

    def request(self, images: np.ndarray, target: Target, output: str | int | None) -> tuple[np.ndarray, ...]:
        """For each image: the file's `target` and `output`, and the value to accept (NaN: any on the wanted side)."""
        count, outputs = len(images), self.outputs
        anywhere = np.full(count, np.nan, np.float32)
        if isinstance(target, str) and target == "flip":
            if outputs.kind == "softmax" and output is not None:
                raise UserError(f"A softmax flips to its runner-up. To choose the class, use the target '{output}'.")
            index = outputs.explained[0] if outputs.kind == "softmax" else self.output_index(output)
            return anywhere, np.full(count, index), anywhere
        if isinstance(target, str):
            index, wanted = self._answer(target, output)
            moved, log_odds = np.full(count, index), self.engine.judge(images)
            there = side(outputs, log_odds, moved) == wanted
            elsewhere = 1 if outputs.kind == "softmax" else np.nan
            return np.where(there, pick(to_value(outputs, log_odds), moved), elsewhere).astype("f4"), moved, anywhere
        if isinstance(target, int | np.integer) and self._is_another_class(int(target), output):
            raise UserError(f"target={target} may be a class or a probability. Write '{target}' or {target}.0.")
        values = np.asarray(target, np.float32)
        if values.shape not in ((), (count,)):
            raise UserError(f"target has {values.size} values for {count} images. Give one, or one for each image.")
        if not np.isfinite(values).all() or (outputs.kind != "regression" and ((values < 0) | (values > 1)).any()):
            raise UserError(f"target={target} is not a probability. Give a number from 0 to 1, 'flip' or a class name.")
        values = np.broadcast_to(values, count).copy()
        return values, np.full(count, self.output_index(output)), values

    def output_index(self, output: str | int | None) -> int:
        known = {self.outputs.names[index]: index for index in self.outputs.explained}
        if output is None and len(known) == 1:
            return self.outputs.explained[0]
        if output is None:
            raise UserError(f"This model explains several outputs, so name one as `output`: {', '.join(known)}.")
        numbered = {str(index): index for index in known.values()} | known
        if str(output) not in numbered:
            raise UserError(f"This model does not explain the output '{output}'. {suggest(str(output), known)}")
        return numbered[str(output)]

    def classes(self, output: str | int | None) -> dict[str, tuple[int, int]]:
        """The output, and the side of it, that each class name stands for."""
        if self.outputs.kind == "softmax":
            return {self.outputs.names[index]: (index, index) for index in self.outputs.explained}
        indexes = self.outputs.explained if output is None else [self.output_index(output)]
        return {self.outputs.side_name(index, bool(up)): (index, up) for index in indexes for up in (0, 1)}

    def _is_another_class(self, number: int, output: str | int | None) -> bool:
        """Whether a class has this name, and lies on the other side than this probability."""
        return self.outputs.kind != "softmax" and self.classes(output).get(str(number), (0, number))[1] != number

    def _answer(self, name: str, output: str | int | None) -> tuple[int, int]:
        if name not in (answers := self.classes(output)):
            raise UserError(f"target '{name}' is not 'flip', a number or a class. {suggest(name, answers)}")
        return answers[name]

    def fitted(self, images: Any) -> np.ndarray:
        """`images` as one array of the packed shape."""
        return fit_images(images, self.card)


def model_file(model: str | os.PathLike[str] | Location) -> Location:
    location = Location.of(model)
    if not location.is_dir():
        return location
    for file in (location / SEARCH, location / ONNX):
        if file.exists():
            return file
    raise UserError(
        f"{location} has no model.onnx. Give the finished run of a generator, such as `joint`. "
        "If this is one, repeat its `cfx train` command."
    )
