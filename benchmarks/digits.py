"""Flips to the runner-up class on MNIST, judged by a network that learned from the true labels alone.

python benchmarks/digits.py SHARDS CLASSIFIER_RUN GENERATOR_RUN

Runs that do not exist yet are trained with the defaults. The other rows weaken each edit by a fixed factor.
"""

import numpy as np
from common import command_line, hardware, print_header, print_row, read_images, train
from sklearn.neural_network import MLPClassifier

from cfx_dist import Explainer
from cfx_dist.classifiers.outputs import take
from cfx_dist.data.dataset import Split
from cfx_dist.inference.engine import apply_edit
from cfx_dist.storage.location import Location


def main():
    parser = command_line(__doc__)
    for name in ("data", "classifier", "generator"):
        parser.add_argument(name)
    options = parser.parse_args()
    if not (Location.of(options.classifier) / "model.safetensors").exists():
        train("classifier", options.classifier, data=options.data)
    train("joint", options.generator, data=options.data, classifier=options.classifier)

    def flat(images):
        return images.reshape(len(images), -1).astype(np.float32) / 255

    judge = MLPClassifier((256,), early_stopping=True, n_iter_no_change=2, random_state=0)
    judge.fit(flat(read_images(options.data, "train")), Split.open(options.data, "train").labels[:, 0].astype(int))
    images, explainer = read_images(options.data, "test", 2000), Explainer(options.generator)
    result = explainer.explain(images)
    print(hardware())
    print(
        f"The MLP agrees with the classifier on {np.mean(judge.predict(flat(images)) == result.before.argmax(1)):.3f}"
    )
    print_header("Strength", "Gain", "The MLP agrees", "L1")
    for strength in (1.0, 0.9, 0.8):
        redrawn = apply_edit(images, strength * result.edits)
        gain = take(explainer.predict(redrawn) - result.before, result.output).mean()
        agrees, distance = judge.predict(flat(redrawn)) == result.output, np.abs(flat(redrawn) - flat(images)).sum(1)
        print_row(strength, float(gain), float(agrees.mean()), f"{distance.mean():.1f}")


if __name__ == "__main__":
    main()
