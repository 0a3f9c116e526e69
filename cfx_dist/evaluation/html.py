"""What every report is made with: one offline page from a template, with its pictures inside it."""

import base64
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from cfx_dist.data.images import encode_image
from cfx_dist.evaluation.text import CAVEAT, NOTHING_FOUND, outcome, sentence


def data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def picture_uri(image: np.ndarray) -> str:
    return data_uri(encode_image(image, "png"))


def render_page(template: str, **values: Any) -> str:
    environment = Environment(loader=PackageLoader("cfx_dist.evaluation"), autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(
        values, sentence=sentence, outcome=outcome, caveat=CAVEAT, nothing_found=NOTHING_FOUND
    )
