"""Shows an exported generator's flips to small CNNs that learned the true labels, and draws a sheet of them.

python benchmarks/judge.py SHARDS RUN OUT

SHARDS has one yes-or-no label. One judge learns from the training patients, as the classifier did, and one from the
validation patients alone, whom neither the classifier nor the generator trained on. The flips are of the test split.
"""

from pathlib import Path

import numpy as np
from common import claimed, command_line, print_header, print_row, quietly, read_images, train
from PIL import Image

from cfx_dist import Explainer
from cfx_dist.config.pack import PackSettings
from cfx_dist.data.dataset import Split
from cfx_dist.evaluation.metrics import newly_clipped
from cfx_dist.inference.torch_engine import on_images
from cfx_dist.packing.pipeline import pack

SHOWN = 7


def from_validation(data, out):
    """Shards whose training split is the validation split of `data`."""
    if not (out / "manifest.json").exists():
        arrays = {}
        for new, old in (("train", "val"), ("val", "test"), ("test", "test")):
            arrays |= {f"x_{new}": read_images(data, old), f"y_{new}": Split.open(data, old).labels[:, 0].astype(int)}
        np.savez(out.with_suffix(".npz"), **arrays)
        pack(out.with_suffix(".npz"), out, PackSettings(size="{}x{}".format(*arrays["x_test"].shape[1:3])))
    return out


def judge(data, out):
    """A function from images to 0 or 1."""
    if not (out / "scores.json").exists():
        train("classifier", out, data=data)
    ctx = claimed("joint", data=data, classifier=out, out=f"{out}-opened", cache_gb=0)
    return lambda images: (on_images(ctx.classifier, ctx.env.device, images)[:, 0] > 0).astype(int)


def main():
    parser = command_line(__doc__)
    for name in ("data", "run", "out"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with quietly():
        data = {"training": options.data, "validation": from_validation(options.data, options.out / "shards")}
        judges = {name: judge(shards, options.out / f"judge-{name}") for name, shards in data.items()}
    explainer, images = Explainer(options.run), read_images(options.data, "test")
    result, rows = explainer.explain(images), []

    titles = [f"Judge from {name} patients{real}" for name in judges for real in ("", ", on the real images")]
    print_header("To", "Images", "Flipped", "Mean edit", "Newly clipped", *titles)
    for wanted in (0, 1):
        own = result.wanted == wanted
        real, redrawn = images[own], result.counterfactuals[own]
        cells = [result.reached[own].mean(), np.abs(redrawn / 255 - real / 255).mean()]
        cells.append(f"{newly_clipped(real, redrawn).mean():.2%}")
        for predict in judges.values():
            cells += [((predict(redrawn) == wanted) & result.reached[own]).mean(), (predict(real) != wanted).mean()]
        print_row(explainer.outputs.class_name(0, wanted), own.sum(), *cells)
        rows += [np.hstack(real[:SHOWN]), np.hstack(redrawn[:SHOWN])]
    Image.fromarray(np.vstack(rows).squeeze()).save(options.out / f"{options.run.name}.png")


if __name__ == "__main__":
    main()
