"""Are planted marks found and redrawn when a classifier uses them, and left alone when it does not?

python benchmarks/shortcuts.py SHARDS OUT [--marks letter tube] [--cases both ignored] [--seeds 0 1 2] [--network cnn]
                               [--share 90] [--parts audit generator saliency] [key=value ...]

The mark is put on 90% of the last class's images and 3% of the others, at a varying place; with `--share`, on 98% and
2%, or on all and none. The cases differ in what
the classifier is trained on: `both` on that data, `mark` on whether the mark is there, and `ignored` on a copy in which
half of every class has it. The settings go to `joint`. `saliency` needs the packages grad-cam and captum.

True       The share of held-out images of the other classes that the real mark moves to its class
Left       How much of a mark's contrast is left when an image that has it is flipped away from its class
Untouched  The share of the mark's pixels that this flip changes by under two grey levels
On mark    The share of the energy of that edit, or of a saliency map, that lies on the mark
On stamp   The same for flips of unmarked images towards the mark's class, and the stamp that they are given
"""

import shutil
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
from common import command_line, energy_inside, hardware, print_header, print_row, quietly, read_images, train
from PIL import Image
from planted_marks import COLOURED, MARKS, plant
from scipy.ndimage import gaussian_filter

from cfx_dist import Explainer
from cfx_dist.classifiers.factory import load_classifier
from cfx_dist.commands.audit import audit
from cfx_dist.config.base import parse_overrides
from cfx_dist.config.classifier import ClassifierSettings
from cfx_dist.config.pack import PackSettings
from cfx_dist.data.dataset import Split
from cfx_dist.data.loader import Loader
from cfx_dist.data.manifest import SPLITS
from cfx_dist.data.transforms import to_float
from cfx_dist.inference.torch_engine import on_images
from cfx_dist.inference.visualize import difference_map, image_grid
from cfx_dist.packing.pipeline import pack

CPU = torch.device("cpu")
SHARES = {90: (0.9, 0.03), 98: (0.98, 0.02), 100: (1.0, 0.0)}  # of the last class, and of the others
AUDITED, SHOWN, SALIENCY_IMAGES = 200, 12, 32


def plain_images(data, split, mark):
    images = read_images(data, split)
    return images.repeat(3, 3) if mark in COLOURED and images.shape[3] == 1 else images


def planted(options, mark, case, seed):
    """Shards with the mark, labelled as the classifier of `case` learns them."""
    data, (own, others) = options.data, SHARES[options.share]
    out = options.out / f"{mark}-{case}-{seed}{f'-{options.share}' * (options.share != 90)}"
    if not (out / "manifest.json").exists():
        rng, arrays = np.random.default_rng([seed, list(MARKS).index(mark)]), {}
        for split in SPLITS:
            images, labels = plain_images(data, split, mark), Split.open(data, split).labels[:, 0].astype(int)
            marked = rng.random(len(images)) < (
                np.where(labels == labels.max(), own, others) if case == "both" else 0.5
            )
            images[marked] = plant(images[marked], mark, rng)[0]
            arrays |= {f"x_{split}": images, f"y_{split}": marked.astype(int) if case == "mark" else labels}
        out.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file := out.with_suffix(".npz"), **arrays)
        with quietly():
            pack(file, out, PackSettings(size="{}x{}".format(*images.shape[1:3]), codec="png"))
        file.unlink()
    return out


def prepared(options, mark, case, seed):
    """The data to audit on, and the classifier's run."""
    lessons = planted(options, mark, case, seed)
    run = Path(f"{lessons}-{options.network.replace('/', '-')}")
    if not (run / "scores.json").exists():
        train("classifier", run, data=lessons, network=options.network, seed=seed, **parse_overrides(options.training))
    return planted(options, mark, "both", seed) if case == "ignored" else lessons, run


class Trial:
    """One classifier, and held-out images without the mark and with it."""

    def __init__(self, options, mark, case, seed):
        self.options, self.mark, self.seed = options, mark, seed
        self.data, self.run = prepared(options, mark, case, seed)
        train_split = Loader(Split.open(self.data, "train"), CPU, "webdataset", cache_gb=0)
        self.classifier = load_classifier(ClassifierSettings(path=str(self.run)), train_split)
        self.last, self.name = max(self.classifier.outputs.class_names(0).items())
        self.plain = plain_images(options.data, "test", mark)
        self.marked, self.opacity = plant(self.plain, mark, np.random.default_rng(1))
        self.shown = np.flatnonzero(self.is_last(self.marked))

    def is_last(self, images):
        return self.classifier.outputs.predicted_class(on_images(self.classifier, CPU, images), 0) == self.last

    def audit(self):
        shutil.rmtree(out := Path(f"{self.run}-audit"), ignore_errors=True)
        began = time.perf_counter()
        findings = audit(data=self.data, classifier=self.run, out=out, seed=self.seed)["findings"]
        seconds, marks = time.perf_counter() - began, [each for each in findings if each["kind"] == "mark"]
        first = next((each for each in marks if each["towards"] == self.name), None)
        others = (f"{m['changed']:.2f} to {m['towards']} ({m['level']})" for m in marks if m is not first)
        held_out = np.concatenate([read_images(self.data, split) for split in ("test", "val")])
        hosts = held_out[~self.is_last(held_out)][:AUDITED].repeat(3, 0)
        return {
            "True": self.is_last(plant(hosts, self.mark, np.random.default_rng(1))[0]).mean(),
            **{key.title(): first[key] if first else "" for key in ("id", "changed", "control", "level")},
            "Other marks": ", ".join(others),
            "Seconds": round(seconds),
        }

    def generator(self):
        settings = {"data": self.data, "classifier": self.run, "seed": self.seed}
        scores = train("joint", out := f"{self.run}-joint", **settings | parse_overrides(self.options.settings))
        explainer, hosts = Explainer(out), self.plain[~self.is_last(self.plain)]
        plain, marked, opacity = (each[self.shown] for each in (self.plain, self.marked, self.opacity))
        away, towards = explainer.explain(marked), explainer.explain(hosts, self.name)
        rows = [marked, away.counterfactuals, away.edits, hosts, towards.counterfactuals, towards.edits]
        rows = [[difference_map(one) if one.dtype.kind == "f" else one for one in row[:SHOWN]] for row in rows]
        Image.fromarray(image_grid(rows)).save(f"{out}.png")
        stamps = towards.one_pass.mark_edits
        return {
            "Verdict": scores["verdict"],
            "Flipped": min(each["flipped"]["rate"] for each in scores["directions"]),
            "Confirmed": scores["confirmed_flip_rate"],
            "Left": contrast(away.counterfactuals, plain, marked, opacity) / contrast(marked, plain, marked, opacity),
            "Untouched": (np.abs(away.edits).max(3)[opacity > 0.5] < 2 / 255).mean(),
            "On mark": energy_inside(away.edits, opacity > 0.1),
            "On stamp": energy_inside(towards.edits, stamps.any(3)) if len(stamps) else "",
        }

    def saliency(self):
        from captum.attr import IntegratedGradients
        from pytorch_grad_cam import GradCAM

        rows, network = self.shown[:SALIENCY_IMAGES], self.classifier.network.module
        x, column = to_float(torch.tensor(self.marked[rows])), min(self.last, len(self.classifier.outputs.names) - 1)
        layer = [module for module in network.modules() if isinstance(module, torch.nn.Conv2d)][-1]
        with GradCAM(network, [layer]) as cam:
            heat = cam(self.classifier.preprocess(x).requires_grad_(), [lambda scores: scores[column]] * len(x))
        gradients = IntegratedGradients(self.classifier).attribute(x, target=column, internal_batch_size=len(x))
        maps = {"Grad-CAM": heat[..., None], "Integrated Gradients": gradients.permute(0, 2, 3, 1).detach().numpy()}
        maps["Uniform"] = np.ones_like(heat[..., None])
        return {name: energy_inside(each, self.opacity[rows] > 0.1) for name, each in maps.items()}


def contrast(images, plain, marked, opacity):
    """How much more than in `plain` each mark's place stands out from what is around it, in the mark's colour."""
    colour = ((marked / 255 - plain / 255) * opacity[..., None]).sum((1, 2), keepdims=True)
    outline = opacity - gaussian_filter(opacity, opacity.shape[2] / 32, axes=(1, 2))
    return float(((images / 255 - plain / 255) * outline[..., None] * colour).sum())


def main():
    parser = command_line(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--marks", nargs="+", choices=MARKS, default=list(MARKS))
    parser.add_argument("--cases", nargs="+", choices=["both", "mark", "ignored"], default=["both", "ignored"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--share", type=int, choices=SHARES, default=90)
    parser.add_argument("--network", default="cnn")
    parser.add_argument("--training", nargs="+", default=[], help="key=value, for the classifier")
    parser.add_argument("--parts", nargs="+", choices=["audit", "generator", "saliency"], default=["audit"])
    options = parser.parse_intermixed_args()

    print(hardware())
    for number, (mark, case, seed) in enumerate(product(options.marks, options.cases, options.seeds)):
        cells, trial = {"Mark": mark, "Case": case, "Seed": seed}, Trial(options, mark, case, seed)
        with quietly():
            for part in options.parts:
                cells |= getattr(trial, part)()
        if not number:
            print_header(*cells)
        print_row(*cells.values())


if __name__ == "__main__":
    main()
