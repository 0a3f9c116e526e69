"""Explains one chunk of images: its pictures first, and then its rows of results, whose file marks it as done."""

import csv
import io
from collections.abc import Sequence
from itertools import islice

import numpy as np

from cfx_dist.classifiers.functions import import_classifier
from cfx_dist.config.commands import ExplainSettings
from cfx_dist.data.images import encode_image, unfit_edit
from cfx_dist.errors import UserError
from cfx_dist.inference.engine import apply_edit, pick, to_value
from cfx_dist.inference.explainer import Explainer
from cfx_dist.inference.pictures import animation, difference_map, difference_png, sheet
from cfx_dist.inference.search import Result, has_reached, refine
from cfx_dist.inference.sources import Chunk
from cfx_dist.storage import Location

COLUMNS = ("image", "output", "target", "before", "after", "status", "strength", "mean_edit", "picture", "problem")
LARGE_IMAGES_AT_ONCE = 4
GIF_FRAMES = 8

Row = dict[str, str]


def part_file(out: Location, chunk: Chunk) -> Location:
    return out / ".parts" / f"{chunk.number:07}.csv"


def as_text(value: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")) else value


class ChunkExplainer:
    def __init__(self, model: Location, out: Location, options: ExplainSettings, threads: int = 0) -> None:
        function = import_classifier(options.classifier) if options.classifier else None
        self.explainer = Explainer(model, function, options.device, threads, options.search_seconds)
        self.out, self.options = out, options
        self.card, self.outputs = self.explainer.card, self.explainer.outputs
        self.targets = [self._parsed(target) for target in options.target]
        blank = np.zeros((1, *self.card.shape), np.uint8 if len(self.card.shape) == 3 else np.float32)
        for target in self.targets:
            self.explainer.request(blank, target, options.output)

    def _parsed(self, target: str) -> str | float:
        # A softmax's class may be called 1. With `--output`, a probability of that output is meant.
        if self.outputs.kind == "softmax" and self.options.output is None and target in self.outputs.names:
            return target
        try:
            return float(target)
        except ValueError:
            return target

    def __call__(self, chunk: Chunk) -> int:
        """Returns the number of images. Doing a chunk again writes the same files again."""
        large = self.options.full_resolution
        images = enumerate(chunk.images(None if large else max(self.card.shape[:2])))
        rows: list[tuple[int, Row]] = []
        while group := list(islice(images, LARGE_IMAGES_AT_ONCE if large else self.explainer.engine.batch_size)):
            for position, image in group:
                if isinstance(image, UserError):
                    if not self.options.skip_damaged:
                        raise UserError(f"{image} --skip-damaged goes on without such images.")
                    rows.append((position, {"status": "damaged", "problem": as_text(str(image))}))
            if good := {position: image for position, image in group if isinstance(image, np.ndarray)}:
                explained = self._explain(list(good.values()), [chunk.file_name(position) for position in good])
                rows += [(position, row) for position, own in zip(good, explained, strict=True) for row in own]
        text = io.StringIO()
        in_order = sorted(rows, key=lambda pair: pair[0])
        csv.DictWriter(text, COLUMNS).writerows({"image": as_text(chunk.names[n]), **row} for n, row in in_order)
        part_file(self.out, chunk).write(text.getvalue().encode(errors="backslashreplace"))
        return len(chunk.names)

    def _explain(self, originals: Sequence[np.ndarray], names: Sequence[str]) -> list[list[Row]]:
        """For each image, a row for each target."""
        images = self.explainer.fitted(originals)
        rows: list[list[Row]] = [[] for _ in names]
        frames: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in names]
        for text, target in zip(self.options.target, self.targets, strict=True):
            asked, moved, accepted = self.explainer.request(images, target, self.options.output)
            first = self.explainer.engine.propose(images, asked, moved)
            result, late = refine(self.explainer.engine, images, accepted, first), first.out_of_time()
            shown = list(zip(result.counterfactuals, result.edits, strict=True))
            if self.options.full_resolution and images.ndim == 4:
                shown = self._on_originals(originals, result, accepted)
            suffix = f".{self.targets.index(target) + 1}" if len(self.targets) > 1 else ""
            before, after = pick(result.before, result.output), pick(result.after, result.output)
            for n, name in enumerate(names):
                frames[n].append(shown[n])
                rows[n].append(
                    {
                        "output": as_text(self.outputs.names[result.output[n]]),
                        "target": as_text(text) if isinstance(target, str) else text,
                        "before": f"{before[n]:.6g}",
                        "after": f"{after[n]:.6g}",
                        "status": "reached" if result.reached[n] else "out of time" if late[n] else "not reached",
                        "problem": "The search was cut short by its time limit." if late[n] else "",
                        "strength": f"{result.strength[n]:.3g}",
                        "mean_edit": f"{np.abs(result.edits[n]).mean():.4g}",
                        "picture": self._write(name + suffix, *shown[n], reached=result.reached[n]),
                    }
                )
        if images.ndim == 4:
            for n, name in enumerate(names):
                self._write_sequences(name, originals[n] if self.options.full_resolution else images[n], frames[n])
        return rows

    def _on_originals(
        self, originals: Sequence[np.ndarray], result: Result, accepted: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """The edited originals and their edits. `result` is corrected to the classifier's answers for them."""
        pairs = zip(originals, result.edits, strict=True)
        edits = [unfit_edit(edit, original.shape[:2], self.card.fit) for original, edit in pairs]
        pictures = [apply_edit(original, edit) for original, edit in zip(originals, edits, strict=True)]
        log_odds = self.explainer.engine.judge(self.explainer.fitted(pictures))
        result.after = to_value(self.outputs, log_odds)
        result.reached = has_reached(self.outputs, log_odds, accepted, result.output, result.wanted)
        return list(zip(pictures, edits, strict=True))

    def _write(self, name: str, picture: np.ndarray, edit: np.ndarray, reached: bool) -> str:
        extension = "png" if picture.ndim == 3 else "npy"
        file = f"{'counterfactuals' if reached else 'not-reached'}/{name}.{extension}"
        (self.out / file).write(encode_image(picture, extension))
        if picture.ndim == 3:
            (self.out / f"differences/{name}.png").write(difference_png(edit))
        return file

    def _write_sequences(self, name: str, original: np.ndarray, frames: list[tuple[np.ndarray, np.ndarray]]) -> None:
        pictures = [picture for picture, _ in frames]
        if len(frames) > 1:
            strip = sheet([pictures, [difference_map(edit) for _, edit in frames]])
            (self.out / f"strips/{name}.png").write(encode_image(strip, "png"))
        elif self.options.gif:
            pictures = [apply_edit(original, np.float32(part) * frames[0][1]) for part in np.linspace(0, 1, GIF_FRAMES)]
        if self.options.gif:
            (self.out / f"gifs/{name}.gif").write(animation(pictures))
