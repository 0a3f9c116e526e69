"""What an exported file says about itself, in the ONNX metadata entry `cfx`."""

from typing import Any

from cfx_dist.classifiers.probes import Probe
from cfx_dist.config.classifier import Outputs
from cfx_dist.data.manifest import Fitting

FORMAT_VERSION = 2
METADATA_KEY, CHECKSUM_KEY = "cfx", "cfx_checksum"

INPUTS = ("image", "target", "output")
OUTPUTS = ("counterfactual", "edit", "before", "after")
INNER = ("before_log_odds", "after_log_odds", "goal_log_odds", "moved_output")
"""Named values inside the graph, which the strength search reads."""


class Card(Fitting):
    format_version: int = FORMAT_VERSION
    method: str
    outputs: Outputs
    typical_log_odds: list[list[float]]
    preprocessing: dict[str, Any]  # what the graph does to an image for the classifier
    classifier_inside: bool
    classifier_returns: str
    scores: dict[str, Any]
    clipping_limit: float = 1.0
    probe: Probe | None = None  # of a classifier that is not inside
