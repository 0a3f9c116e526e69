"""Draws the README's picture from the output of `cfx demo`, with the first test image of each class.

python benchmarks/readme_picture.py cfx-demo docs/pictures/demo.png
"""

import sys
from pathlib import Path

import numpy as np
from common import read_images
from matplotlib.figure import Figure

from cfx_dist import Explainer
from cfx_dist.data.dataset import Split
from cfx_dist.inference.visualize import difference_map, rgb

TITLES = {"honest": "Looks at\nthe lung", "cheat": "Reads the\nletter too"}


def main(demo, file):
    labels = Split.open(str(demo / "shards"), "test").labels
    images = read_images(demo / "shards", "test")[[np.flatnonzero((labels == both).all(1))[0] for both in (0, 1)]]
    figure = Figure((10, 3.7), dpi=110, layout="constrained")
    for row, (name, title) in zip(figure.subplots(2, 6), TITLES.items(), strict=True):
        result, panels = Explainer(demo / name).explain(images), []
        for n, image in enumerate(images):
            panels += [
                (rgb(image), f"Effusion {result.before[n, 0]:.0%}"),
                (rgb(result.counterfactuals[n]), f"Redrawn: {result.after[n, 0]:.0%}"),
                (difference_map(result.edits[n], 0.5), "Difference"),
            ]
        for axes, (picture, caption) in zip(row, panels, strict=True):
            axes.imshow(picture, interpolation="bicubic")
            axes.set(xticks=[], yticks=[])
            axes.set_title(caption, fontsize=10)
        row[0].set_ylabel(title, fontsize=11, weight="bold")
    figure.savefig(file)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
