"""Networks from timm, with the preprocessing that they were trained with."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from cfx_dist.errors import UserError, suggest
from cfx_dist.nets.classifiers import OWN_NETWORKS, Preprocess, build_network
from cfx_dist.nets.published import PUBLISHED_NETWORKS, published_network


def architecture(name: str) -> str | None:
    """The timm architecture in a name such as `timm/resnet18.a1_in1k`, if it is one."""
    import timm

    short = name.removeprefix("hf-hub:").removeprefix("timm/")
    return short if timm.is_model(short) else None


def is_timm_name(name: str) -> bool:
    return name.startswith(("hf-hub:", "timm/")) or architecture(name) is not None


def create(name: str, pretrained: bool, **options: Any) -> Any:
    import timm

    if "/" not in name and not architecture(name):  # a misspelling, which need not be sent to the Hub
        raise UserError(f"There is no network '{name}'. {suggest(name, ['cnn', 'mlp', *timm.list_models()])}")
    try:
        known = architecture(name) or f"hf-hub:{name.removeprefix('hf-hub:')}"
        return timm.create_model(known, pretrained=pretrained, **options)
    except Exception as error:  # timm and the Hub client raise many kinds
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the timm model '{name}': {reason} Check the name. Without access to huggingface.co, "
            "copy the model into the HF_HOME of every node."
        ) from None


def trainable_network(
    name: str, shape: Sequence[int], outputs: int, fresh: bool, latent_size: int | None = None
) -> nn.Module:
    """The network of a `classifier` run. Pretrained weights are fetched only when it is `fresh`."""
    if name in PUBLISHED_NETWORKS:
        return published_network(name, shape, outputs, latent_size)
    if len(shape) == 1:
        return build_network("mlp", shape, outputs)
    if name in OWN_NETWORKS:
        return build_network(name, shape, outputs)
    model: Any = create(name, pretrained=fresh and ("/" in name or "." in name), num_classes=outputs)
    card = model.pretrained_cfg
    size = card["input_size"][1:] if card.get("fixed_input_size") else None
    return nn.Sequential(Preprocess(card["input_size"][0], size, mean=card["mean"], std=card["std"]), model)
