"""The default method beside Latent Shift and the two controls, on any packed data with labels.

python benchmarks/comparison.py SHARDS OUT [--networks cnn resnet18] [--seeds 0 1 2] [--train-images N] [key=value ...]

Each network is trained once, and is then explained once for each seed. `--train-images` gives the generator and its
twins only that many of the training images.
"""

import json
from pathlib import Path

import numpy as np
from common import command_line, hardware, print_header, print_row, quietly, read_images, train

from cfx_dist.commands.evaluate import compare
from cfx_dist.config.base import parse_overrides
from cfx_dist.config.commands import EvaluateSettings
from cfx_dist.config.pack import PackSettings
from cfx_dist.evaluation.text import HEADLINES
from cfx_dist.packing.pipeline import pack
from cfx_dist.storage.location import Location
from cfx_dist.storage.output_folders import COMPARISON
from cfx_dist.training.dist import DistEnv


def fewer(data, count, out):
    if not (out / "manifest.json").exists():
        arrays = {"x_train": read_images(data, "train", count)} | {
            f"x_{s}": read_images(data, s) for s in ("val", "test")
        }
        np.savez(out.with_suffix(".npz"), **arrays)
        with quietly():
            pack(out.with_suffix(".npz"), out, PackSettings(size="{}x{}".format(*arrays["x_test"].shape[1:3])))
    return out


def main():
    parser = command_line(__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--recipe", default="joint")
    parser.add_argument("--networks", nargs="+", default=["cnn", "resnet18"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--baselines", nargs="*", default=["latent-shift", "pixel-attack", "swap"])
    parser.add_argument("--train-images", type=int)
    options = parser.parse_intermixed_args()
    out, count = options.out, options.train_images

    print(hardware())
    print_header("Classifier", "Seed", "Method", "Counterfactuals", *(measure.title for measure in HEADLINES))
    for network in options.networks:
        classifier = out / network.replace("/", "-")
        if not (classifier / "scores.json").exists():
            train("classifier", classifier, data=options.data, network=network)
        data = fewer(options.data, count, out / f"shards-{count}") if count else options.data
        for seed in options.seeds:
            run = Path(f"{classifier}-{options.recipe}-{count or 'all'}-{seed}")
            settings = {"data": data, "classifier": classifier, "seed": seed} | parse_overrides(options.settings)
            table, stored = {run.name: train(options.recipe, run, **settings)}, run / "evaluation" / COMPARISON
            if options.baselines and not stored.exists():
                with quietly():
                    baselines = EvaluateSettings(baselines=options.baselines)
                    compare([Location.of(run)], Location.of(stored.parent), baselines, DistEnv.single())
            for name, scores in (json.loads(stored.read_text()) if options.baselines else table).items():
                method = options.recipe if name == run.name else name
                print_row(network, seed, method, scores["verdict"], *(measure.show(scores) for measure in HEADLINES))


if __name__ == "__main__":
    main()
