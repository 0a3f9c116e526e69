"""Planted truth: does the edit land on the feature that the classifier uses, and spare one that only goes with it?

python benchmarks/planted.py OUT [--data SHARDS] [--features opacity tag] [--seeds 0 1 2] [key=value ...]

Two features are added to phantoms, or to any packed images, and agree nine times in ten. A classifier is taught one of
them on a copy in which they are independent. `--case labels` teaches it both, as two labels, and `--case function`
hides it inside a function that has no gradient. The features `stain` and `sticker` make the images colour.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import claimed, command_line, energy_inside, hardware, print_header, print_row, quietly, read_images, train
from PIL import Image

from cfx_dist.classifiers.formats import open_network
from cfx_dist.config.base import parse_overrides
from cfx_dist.config.classifier import FROM_PYTHON, ClassifierSettings
from cfx_dist.config.pack import PackSettings
from cfx_dist.data.manifest import SPLITS
from cfx_dist.evaluation.scores import flip_scores
from cfx_dist.inference.visualize import difference_map, image_grid
from cfx_dist.packing.pipeline import pack
from cfx_dist.packing.sources.phantom import draw
from cfx_dist.runs.evaluate import Evaluator
from cfx_dist.runs.train import train as train_generator
from cfx_dist.storage.location import Location

PHANTOMS = {"train": 3000, "val": 300, "test": 300}
WANDER = 0.015  # how far a feature strays from its place, as a share of the width
WHITE = (1.0, 1.0, 1.0)


def blob(x, y):
    return 0.6 * np.exp(-((x - 0.32) ** 2 + (y - 0.5) ** 2) / (2 * 0.06**2))


def square(x, y):
    return 1.0 * ((abs(x - 0.88) < 0.045) & (abs(y - 0.1) < 0.045))


# Each feature's opacity at a place in the unit square, and its colour.
FEATURES = {
    "opacity": (blob, WHITE),
    "tag": (square, WHITE),
    "line": (lambda x, y: 0.8 * ((abs(x - 0.62 - 0.4 * (y - 0.25)) < 0.011) & (abs(y - 0.4) < 0.15)), WHITE),
    "ring": (lambda x, y: 0.8 * (abs(np.hypot(x - 0.28, y - 0.35) - 0.08) < 0.01), WHITE),
    "stain": (blob, (0.9, 0.2, 0.3)),
    "sticker": (square, (0.1, 0.8, 0.3)),
}


def plant(images, names, agreement, wander, rng):
    """The images with features, which of them each has [N, 2], and where each is or would be [2, N, H, W]."""
    count, height, width, channels = images.shape
    channels = 3 if any(FEATURES[name][1] != WHITE for name in names) else channels
    first = rng.random(count) < 0.5
    present = np.stack([first, first == (rng.random(count) < agreement)], 1)
    planted, regions = images.astype(np.float32), []
    y, x = np.meshgrid((np.arange(height) + 0.5) / height, (np.arange(width) + 0.5) / width, indexing="ij")
    for name, has, reach in zip(names, present.T, (wander, WANDER), strict=True):
        shape, colour = FEATURES[name]
        right, down = rng.uniform(-reach, reach, (2, count, 1, 1))
        opacity = shape(x - right, y - down).astype(np.float32)
        regions.append(opacity > 0.15)
        planted = planted + (opacity * has[:, None, None])[..., None] * (255 * np.float32(colour[:channels]) - planted)
    return planted.round().astype(np.uint8), present, regions


def pack_copies(out, data, names, wander, side):
    """Packs `lessons` and `shards`. Returns the test images of `shards`, and the features' regions in them."""
    rng = np.random.default_rng(0)
    if data:
        plain = {split: read_images(data, split) for split in SPLITS}
    else:
        plain = {
            s: np.stack([draw(rng, side, effusion=False, tag=False).values for _ in range(n)])
            for s, n in PHANTOMS.items()
        }
    out.mkdir(parents=True, exist_ok=True)
    for copy, agreement in (("lessons", 0.5), ("shards", 0.9)):
        arrays = {}
        for split in SPLITS:
            arrays[f"x_{split}"], arrays[f"y_{split}"], regions = plant(plain[split], names, agreement, wander, rng)
        if not (out / copy / "manifest.json").exists():
            np.savez(out / f"{copy}.npz", **arrays)
            with quietly():
                pack(
                    out / f"{copy}.npz",
                    out / copy,
                    PackSettings(size="{}x{}".format(*arrays["x_test"].shape[1:3]), codec="png"),
                )
    return arrays["x_test"], regions


def as_function(run, shape):
    network = open_network(ClassifierSettings(path=str(run)), shape, torch.device("cpu"), None)
    return lambda x: network(torch.from_numpy(x)).detach().numpy()


def main():
    parser = command_line(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--data")
    parser.add_argument("--size", type=int, default=64, help="of the phantoms")
    parser.add_argument("--features", nargs=2, choices=FEATURES, default=["opacity", "tag"])
    parser.add_argument("--used", nargs="+", type=int, default=[0, 1], help="which features to teach, by position")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--wander", type=float, default=WANDER, help="how far the first feature strays from its place")
    parser.add_argument("--case", choices=["plain", "labels", "function"], default="plain")
    options = parser.parse_intermixed_args()
    out, names = options.out, options.features
    images, regions = pack_copies(out, options.data, names, options.wander, options.size)
    shape, row_of = images.shape[1:], {image.tobytes(): row for row, image in enumerate(images)}

    print(hardware())
    print_header("Used", "Unused", "Seed", "Flips", "Confirmed", "Energy in used", "Energy in unused")
    both = options.case == "labels"
    for seed in options.seeds:
        for used in options.used:
            name, labels = ("both", "label0,label1") if both else (names[used], f"label{used}")
            classifier = out / f"{name}-classifier"
            train("classifier", classifier, data=out / "lessons", labels=labels)
            function = as_function(classifier, shape) if options.case == "function" else None
            settings = {"data": out / "shards", "classifier": FROM_PYTHON if function else classifier, "seed": seed}
            settings |= {"out": out / f"{name}-{options.case}-{seed}"} | parse_overrides(options.settings)
            with quietly():
                ctx = claimed("joint", function, **settings)
                ctx = replace(ctx, shared=Location.of(out / f"{name}-twins"))
                generator = train_generator(ctx)
                results = Evaluator.prepare(ctx, ctx.test, ctx.shared).results(generator, used if both else 0)
            scores, rows = flip_scores(results), [row_of[image.tobytes()] for image in results.images]
            energy = [energy_inside(results.result.edits, regions[feature][rows]) for feature in (used, 1 - used)]
            print_row(names[used], names[1 - used], seed, scores["flip_rate"], scores["confirmed_flip_rate"], *energy)
            shown = (
                results.images[:12],
                results.result.counterfactuals[:12],
                map(difference_map, results.result.edits[:12]),
            )
            Image.fromarray(image_grid(shown)).save(out / f"{names[used]}-{options.case}-{seed}.png")


if __name__ == "__main__":
    main()
