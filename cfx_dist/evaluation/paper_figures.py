"""The figures of the two papers: the latent plane, traversals as densities, and the two extreme targets."""

import io
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from scipy.stats import gaussian_kde

from cfx_dist.evaluation.evidence import Evidence
from cfx_dist.evaluation.figures import chart
from cfx_dist.evaluation.latents import on_plane
from cfx_dist.inference.engine import apply_edit, pick, to_value
from cfx_dist.inference.graph import TorchEngine
from cfx_dist.inference.pictures import difference_map

MOST_SHOWN = 1000
STOPS = np.array([0.02, 0.12, 0.5, 0.88, 0.98])  # about evenly spaced as log-odds, and so as a regressor's values


def latent_plane(evidence: Evidence) -> bytes | None:
    """None for a method without latents."""
    generator = evidence.engine.generator

    def latent(x: torch.Tensor) -> torch.Tensor:
        z = generator.latent(x)
        return x.new_empty(len(x), 0) if z is None else z

    latents = evidence.engine.run(latent, evidence.images[:MOST_SHOWN])
    if not latents.size or not np.isfinite(latents).all():
        return None
    points = on_plane(latents)
    with chart(stream := io.BytesIO(), 5, 3.8) as figure:
        axes = figure.subplots()
        for answer, name in evidence.sides.items():
            own = points[evidence.source[:MOST_SHOWN] == answer]
            axes.scatter(own[:, 0], own[:, 1], s=6, label=name)
        figure.legend(loc="outside right upper", frameon=False, markerscale=2, fontsize=8)
    return stream.getvalue()


def density_traversal(evidence: Evidence, row: int) -> bytes:
    """One vector and its counterfactuals, each as a kernel density estimate of its values (the thesis' figure 3.5)."""
    _, result = evidence.ask(np.full(len(STOPS), row), STOPS)
    vectors = np.nan_to_num(np.vstack([evidence.images[row], result.counterfactuals]).astype(np.float64))
    answers = [pick(result.before, result.output)[0], *pick(result.after, result.output)]
    margin = 0.1 * np.ptp(vectors) + 1e-6
    grid = np.linspace(vectors.min() - margin, vectors.max() + margin, 600)
    colours = ["black", *colormaps["viridis"](np.linspace(0, 0.9, len(STOPS)))]
    with chart(stream := io.BytesIO(), 5, 2.8) as figure:
        axes = figure.subplots()
        for number, (values, answer, colour) in enumerate(zip(vectors, answers, colours, strict=True)):
            style: Any = {"color": colour, "linestyle": "-" if number else "--", "label": f"{answer:.3g}"}
            if np.ptp(values):
                axes.plot(grid, gaussian_kde(values)(grid), **style)
            else:
                axes.axvline(values[0], **style)
        axes.set(title=f"Sample {row + 1}", xlabel="Value", ylabel="Density")
        figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    return stream.getvalue()


def extremes(engine: TorchEngine, images: np.ndarray, output: np.ndarray) -> list[np.ndarray]:
    """The thesis' figures 4.3, 4.4 and 4.13, for the first of `images`, from single passes.

    In order: the image; redrawn for 0 and for 1; their difference; the mean of that over `images`; and the image with
    the difference from its own reconstruction added, for 0 and for 1. The two differences share a colour scale.
    """
    images, output = images[:MOST_SHOWN], output[:MOST_SHOWN]
    ends = (np.full((len(images), len(engine.outputs.names)), end, np.float32) for end in (-20, 20))
    low, high = (engine.propose(images, pick(to_value(engine.outputs, end), output), output) for end in ends)
    own = engine.propose(images[:1], pick(to_value(engine.outputs, low.before[:1]), output[:1]), output[:1])
    gaps = np.nan_to_num(high.edits - low.edits)
    full = max(float(np.abs(gaps[0]).max()), 0.02)
    return [
        images[0],
        *(end.counterfactuals[0] for end in (low, high)),
        *(difference_map(gap, full) for gap in (gaps[0], gaps.mean(0))),
        *(apply_edit(images[0], end.edits[0] - own.edits[0]) for end in (low, high)),
    ]
