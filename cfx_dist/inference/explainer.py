"""The Python interface to an exported generator. It imports neither torch nor Ray."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from cfx_dist.classifiers.runtime import Device
from cfx_dist.errors import UserError, suggest
from cfx_dist.inference.engine import pick, side, to_value
from cfx_dist.inference.onnx_engine import OnnxEngine, Outsider
from cfx_dist.inference.search import TRIES, Result, refine
from cfx_dist.storage import Location

SEARCH = "search.safetensors"

Target = str | float | Sequence[float] | np.ndarray


class Explainer:
    """`model` is a `model.onnx`, or the run that holds one.

    `classifier` is needed only when the file could not take the classifier in: the same function of float32
    [N, C, H, W] images that the generator was trained against. `threads` of 0 uses every core.
    A run of `prototype-search` is taken too. It needs torch, and `search_seconds` bounds its time for one batch.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Location,
        classifier: Outsider | None = None,
        device: Device = "auto",
        threads: int = 0,
        search_seconds: float | None = None,
    ) -> None:
        file = model_file(model)
        self.engine: Any
        if file.suffix == ".safetensors":
            from cfx_dist.inference.searching import StoredSearch

            self.engine = StoredSearch(file, device, search_seconds)
        elif search_seconds:
            raise UserError(f"search_seconds is for a `prototype-search` run, and {file} is a generator. Omit it.")
        else:
            self.engine = OnnxEngine(file.read(), device, classifier, threads, str(file))
        self.card = self.engine.card
        self.outputs = self.card.outputs

    def predict(self, images: Any) -> np.ndarray:
        """The classifier's probabilities, or a regressor's values: [N, K]."""
        return to_value(self.outputs, self.engine.judge(self.fitted(images)))

    def explain(
        self, images: Any, target: Target = "flip", output: str | int | None = None, search: bool = True
    ) -> Result:
        """Redraw `images` as the classifier would need them to be to give the answer `target`.

        `images` are uint8 [N, H, W, C] or [N, H, W], or a list of such images; other sizes are fitted as in packing.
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

    def _answer(self, name: str, output: str | int | None) -> tuple[int, int]:
        """The output, and the side of it, that a class name stands for."""
        indexes = self.outputs.explained if output is None else [self.output_index(output)]
        answers = {self.outputs.side_name(index, bool(up)): (index, up) for index in indexes for up in (0, 1)}
        if self.outputs.kind == "softmax":
            answers = {self.outputs.names[index]: (index, index) for index in self.outputs.explained}
        if name not in answers:
            raise UserError(f"target '{name}' is not 'flip', a number or a class. {suggest(name, answers)}")
        return answers[name]

    def fitted(self, images: Any) -> np.ndarray:
        """`images` as one array of the packed shape."""
        shape = tuple(self.card.shape)
        if not len(images):
            raise UserError("images is empty. Give at least one.")
        if len(shape) == 1:
            vectors = np.asarray(images, np.float32)
            if vectors.shape[1:] != shape:
                raise UserError(f"This model takes vectors [N, {shape[0]}], and got {list(vectors.shape)}.")
            return vectors
        if isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.shape[1:] == shape:
            return images
        from cfx_dist.data.images import fit_image

        fitted = []
        for image in map(np.asarray, images):
            # A lone [H, W, C] image would otherwise pass for H images that are C pixels wide.
            plausible = image.shape[1] > 4 if image.ndim == 2 else image.ndim == 3 and image.shape[2] in (1, 3)
            if image.dtype != np.uint8 or not plausible:
                raise UserError(
                    f"Each image must be uint8 [H, W] or [H, W, C] with C of 1 or 3, and one is {image.dtype} "
                    f"{list(image.shape)}. Put a single image in a list, and scale floats to 0-255."
                )
            fitted.append(fit_image(np.atleast_3d(image), (shape[0], shape[1], shape[2]), self.card.fit))
        return np.stack(fitted)


def model_file(model: str | os.PathLike[str] | Location) -> Location:
    location = Location.of(model)
    if not location.is_dir():
        return location
    for file in (location / SEARCH, location / "model.onnx"):
        if file.exists():
            return file
    raise UserError(f"{location} has no model.onnx. Give the finished run of a generator, such as `joint`.")
