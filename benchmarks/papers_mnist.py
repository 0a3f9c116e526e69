"""The slides' table: the prototype search with a plain and with a supervised autoencoder, beside the default method.

python benchmarks/papers_mnist.py --data MNIST --work DIR [--classifier RUN] [--default RUN] [--images 1000]

MNIST is packed data. A classifier and a `joint` run against it are trained unless they are named.
"""

import time
from functools import cache

import numpy as np
from common import hardware, print_header, print_row, read_images, train
from papers_common import Pieces, Runs, is_trained, study_options, trained, with_spread

from cfx_dist.inference.strength_search import explain_batch
from cfx_dist.inference.torch_engine import engine_for
from cfx_dist.papers.autoencoder import open_autoencoder
from cfx_dist.papers.extras import slides_values
from cfx_dist.runs.export import open_generator
from cfx_dist.storage.location import Location
from cfx_dist.training.dist import DistEnv

PIECE = 100  # images
PUBLISHED = {  # gain, realism, actionability
    "plain": ("0.552 ± 0.106", "0.253 ± 0.010", "26.2 ± 13.8"),
    "supervised": ("0.839 ± 0.160", "0.249 ± 0.012", "38.4 ± 18.5"),
}
ROWS = ("plain", "supervised", "default", "supervised-guide")


class Table(Runs):
    """`supervised-guide` is the supervised autoencoder with the separate classifier, to tell their effects apart."""

    def __init__(self, options):
        super().__init__(options)
        self.images = read_images(options.data, "test", options.images)
        self.engine = cache(self._engine)

    def train(self, name):
        recipes = {"classifier": "classifier", "supervised": "supervised-autoencoder"}
        own = {"data": self.options.data, "steps": self.options.steps}
        own |= {"seed": 1, "input_noise": 0} if name == "judge" else {}
        return trained(recipes.get(name, "plain-autoencoder"), self.work / name, **own)

    def _engine(self, row):
        """A row's engine, and the autoencoder that judges realism."""
        inputs = {"data": self.options.data, "classifier": self.folder(row if row == "supervised" else "classifier")}
        if row == "default":
            run = self.options.default or self.work / "joint"
            if not self.options.default:
                train("joint", run, **inputs)
        elif not is_trained(run := self.work / f"search-{row}-{self.options.rounds}"):
            own = {"autoencoder": self.folder(row.partition("-")[0]), "search_rounds": self.options.rounds}
            trained("prototype-search", run, batch_size=PIECE, precision=self.options.precision, **inputs, **own)
        ctx, generator = open_generator(Location.of(run), DistEnv.single())
        return engine_for(generator), open_autoencoder(Location.of(self.folder("judge")), ctx.task, "judge")

    def piece(self, row, start):
        (engine, judge), images = self.engine(row), self.images[start : start + PIECE]
        flip, began = np.full(len(images), np.nan, np.float32), time.monotonic()
        # The searches stand as published, without the strength search that the default method has.
        result = explain_batch(engine, images, flip, np.zeros(len(images), int), search=row == "default")
        seconds = time.monotonic() - began
        values = slides_values(engine, images, result, judge)
        return values | {
            "flipped": result.reached,
            "seconds": [seconds / len(images)],
            "shown": result.counterfactuals[:16],
        }


def main():
    parser = study_options(__doc__)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=1000, help="of each autoencoder")
    parser.add_argument("--rounds", type=int, default=2, help="of the search")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of the search's gradients")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS[:3])
    options = parser.parse_args()
    pieces, table, rows = Pieces(options.work, options.seconds), Table(options), {}
    for name in ("plain", "supervised", "judge"):
        print(f"The {name} autoencoder:", pieces.get(f"quality-{name}", table.quality, name))
    for row in options.rows:
        name = row if row == "default" else f"{row}-{options.rounds}"
        parts = [pieces.get(f"{name}-{at}", table.piece, row, at) for at in range(0, len(table.images), PIECE)]
        rows[row] = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    print(f"\n{len(table.images):,} test images, on {hardware()}. The slides' figures are in brackets.\n")
    print_header("", "Flipped", "Gain", "Realism", "Actionability", "Realism of the originals", "Seconds an image")
    for row, values in rows.items():
        ours = [
            with_spread(values[key], style)
            for key, style in (("gain", ".3f"), ("realism", ".2f"), ("actionability", ".1f"))
        ]
        cells = (
            [f"{own} ({theirs})" for own, theirs in zip(ours, PUBLISHED[row], strict=True)]
            if row in PUBLISHED
            else ours
        )
        real = with_spread(values["realism_of_real"], ".2f")
        print_row(row, values["flipped"].mean(), *cells, real, f"{values['seconds'].mean():.2g}")


if __name__ == "__main__":
    main()
