"""Does the audit find a planted mark that a classifier uses, and leave alone one that it ignores?

python benchmarks/shortcuts.py SHARDS OUT [--marks letter tube] [--cases both ignored] [--seeds 0 1 2] [--network cnn]

The mark is put on 90% of the last class's images and 3% of the others, at a varying place. The cases differ in what
the classifier is trained on: `both` on that data, `mark` on whether the mark is there, and `ignored` on a copy in which
half of every class has it. `True` is the share of held-out images of the other classes that the real mark moves to its
class.
"""

import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import command_line, hardware, print_header, print_row, quietly, read_images, train
from planted_marks import COLOURED, MARKS, plant

from cfx_dist.classifiers.factory import load_classifier
from cfx_dist.commands.audit import audit
from cfx_dist.config.classifier import ClassifierSettings
from cfx_dist.config.pack import PackSettings
from cfx_dist.data.dataset import Split
from cfx_dist.data.loader import Loader
from cfx_dist.data.manifest import SPLITS
from cfx_dist.inference.torch_engine import on_images
from cfx_dist.packing.pipeline import pack

CPU = torch.device("cpu")


def plain_images(data, split, mark):
    images = read_images(data, split)
    return images.repeat(3, 3) if mark in COLOURED and images.shape[3] == 1 else images


def planted(data, out, mark, case, seed):
    """Shards with the mark, labelled as the classifier of `case` learns them."""
    if not (out / "manifest.json").exists():
        rng, arrays = np.random.default_rng([seed, list(MARKS).index(mark)]), {}
        for split in SPLITS:
            images, labels = plain_images(data, split, mark), Split.open(data, split).labels[:, 0].astype(int)
            marked = rng.random(len(images)) < (np.where(labels == labels.max(), 0.9, 0.03) if case == "both" else 0.5)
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
    lessons = planted(options.data, options.out / f"{mark}-{case}-{seed}", mark, case, seed)
    run = Path(f"{lessons}-{options.network.replace('/', '-')}")
    if not (run / "scores.json").exists():
        train("classifier", run, data=lessons, network=options.network, seed=seed)
    return planted(
        options.data, options.out / f"{mark}-both-{seed}", mark, "both", seed
    ) if case == "ignored" else lessons, run


def true_effect(mark, data, run, audit_folder):
    """On the images that the audit used."""
    classifier = load_classifier(ClassifierSettings(path=str(run)), Loader(Split.open(data, "train"), CPU, cache_gb=0))
    used, last = set(pd.read_csv(audit_folder / "images.csv")["image"]), max(classifier.outputs.class_names(0))
    images = np.concatenate(
        [read_images(data, s)[np.isin(Split.open(data, s).names(), list(used))] for s in SPLITS[1:]]
    )

    def is_last(some):
        return classifier.outputs.predicted_class(on_images(classifier, CPU, some), 0) == last

    others = images[~is_last(images)].repeat(3, 0)
    return is_last(plant(others, mark, np.random.default_rng(1))[0]).mean(), classifier.outputs.class_names(0)[last]


def main():
    parser = command_line(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--marks", nargs="+", choices=MARKS, default=list(MARKS))
    parser.add_argument("--cases", nargs="+", choices=["both", "mark", "ignored"], default=["both", "ignored"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--network", default="cnn")
    options = parser.parse_args()

    print(hardware())
    print_header("Mark", "Case", "Seed", "True", "First mark", "Control", "Level", "Other marks", "Seconds")
    for mark, case, seed in ((m, c, s) for m in options.marks for c in options.cases for s in options.seeds):
        data, run = prepared(options, mark, case, seed)
        shutil.rmtree(out := Path(f"{run}-audit"), ignore_errors=True)
        began = time.perf_counter()
        with quietly():
            findings = audit(data=data, classifier=run, out=out, seed=seed)["findings"]
        seconds, (truth, name) = time.perf_counter() - began, true_effect(mark, data, run, out)
        marks = [each for each in findings if each["kind"] == "mark"]
        first = next((each for each in marks if each["towards"] == name), None)
        cells = [first[key] for key in ("changed", "control", "level")] if first else ["", "", ""]
        others = (
            f"{each['changed']:.2f} to {each['towards']} ({each['level']})" for each in marks if each is not first
        )
        print_row(mark, case, seed, truth, *cells, ", ".join(others), round(seconds))


if __name__ == "__main__":
    main()
