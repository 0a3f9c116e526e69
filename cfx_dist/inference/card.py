"""What an exported file says about itself, in the ONNX metadata entry `cfx`."""

from typing import Any

from pydantic import BaseModel

from cfx_dist.config.classifier import Outputs
from cfx_dist.data.manifest import Fit

FORMAT_VERSION = 1
METADATA_KEY = "cfx"

INPUTS = ("image", "target", "output")
OUTPUTS = ("counterfactual", "edit", "before", "after")
INNER = ("before_log_odds", "after_log_odds", "goal_log_odds", "moved_output")
"""Named values inside the graph, which the strength search reads."""


class Card(BaseModel):
    format_version: int = FORMAT_VERSION
    method: str
    shape: list[int]
    fit: Fit
    outputs: Outputs
    typical_log_odds: list[list[float]]
    preprocessing: dict[str, Any]  # what the graph does to an image for the classifier
    classifier_inside: bool
    classifier_returns: str
    scores: dict[str, Any]
    clipping_limit: float = 1.0
