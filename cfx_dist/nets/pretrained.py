"""Pretrained networks that measure how images look, for scores and as a loss. Weights are fetched only on request."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfx_dist.errors import UserError, first_line
from cfx_dist.nets.backbones import Preprocess, create_timm_model
from cfx_dist.nets.state_dicts import read_weights
from cfx_dist.storage.location import Location

FEATURE_MODEL = "timm/resnet18.a1_in1k"
LPIPS_MODEL = "timm/vgg16.tv_in1k"
LPIPS_LEAST_SIDE = 32
ALEXNET = "alexnet-owt-7be5be79.pth"


def _weights_file(source: str, download: bool) -> Path:
    """`source` is a file, or the id of a model on the Hugging Face Hub."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if Location.of(source).exists():
        return Location.of(source).local()
    try:
        if isinstance(cached := try_to_load_from_cache(source, "model.safetensors"), str):
            return Path(cached)
        if download:
            return Path(hf_hub_download(source, "model.safetensors"))
    except Exception as error:  # the Hub client raises many kinds
        raise UserError(f"the weights {source} are no file here, and cannot be fetched ({first_line(error)})") from None
    raise UserError(f"the weights of {source} are not on this machine; `cfx evaluate RUN --download` fetches them")


def load_features(download: bool) -> nn.Module:
    """Images in [0, 1] to the pooled features of an ImageNet ResNet-18."""
    weights = read_weights(str(_weights_file(FEATURE_MODEL, download)))
    model = create_timm_model(FEATURE_MODEL, pretrained=False)
    model.load_state_dict(weights)
    model.reset_classifier(0)
    card = model.pretrained_cfg
    return nn.Sequential(Preprocess(3, (128, 128), mean=card["mean"], std=card["std"]), model).eval()


class Lpips(nn.Module):
    """LPIPS [N] of two batches of images in [0, 1]. `source` holds torchvision's AlexNet or VGG-16."""

    def __init__(self, source: str, download: bool) -> None:
        super().__init__()
        weights = read_weights(str(_weights_file(source, download)))
        if "features.0.weight" not in weights:
            raise UserError(f"{source} holds neither AlexNet nor VGG-16 with torchvision's layer names")
        self.backbone = "alex" if weights["features.0.weight"].shape[-1] == 11 else "vgg"
        with warnings.catch_warnings(action="ignore"):
            import lpips

            self.metric = lpips.LPIPS(pretrained=False, net=self.backbone, pnet_rand=True, verbose=False)
        # The linear weights are part of the installed package, and in a format too old for torch's safe loader.
        own = Path(lpips.__file__).parent / "weights" / "v0.1" / f"{self.backbone}.pth"
        self.metric.load_state_dict(torch.load(own, map_location="cpu", weights_only=False), strict=False)
        # lpips keeps the layers' numbers and groups them into slices.
        names = self.metric.net.state_dict()
        self.metric.net.load_state_dict({name: weights[f"features.{name.partition('.')[2]}"] for name in names})
        self.prepare = Preprocess(3, pixel_range=(-1, 1))
        self.eval().requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        with torch.autocast(first.device.type, enabled=False):
            return self.metric(self._prepared(first), self._prepared(second)).flatten()

    def _prepared(self, x: Tensor) -> Tensor:
        if min(x.shape[2:]) < LPIPS_LEAST_SIDE:
            x = F.interpolate(x.float(), [max(side, LPIPS_LEAST_SIDE) for side in x.shape[2:]], mode="bilinear")
        return self.prepare(x.float())


def perceptual_loss(
    weights: str | None, shape: Sequence[int], device: torch.device
) -> Callable[[Tensor, Tensor], Tensor]:
    """The mean LPIPS of two batches. A function and not a module, so that no checkpoint or DDP wrapper takes it in.

    `weights` is a file or a Hub id. Without one, AlexNet is looked for where torchvision keeps it.
    """
    if len(shape) == 1:
        raise UserError("perceptual_weight: LPIPS compares images, and data holds vectors. Set perceptual_weight=0.")
    source = weights or str(Path(torch.hub.get_dir(), "checkpoints", ALEXNET))
    try:
        if not weights and not Path(source).exists():
            raise UserError("AlexNet is not in torchvision's cache")
        lpips = Lpips(source, download=True).to(device)
    except UserError as error:
        raise UserError(
            f"lpips_weights: LPIPS needs a pretrained backbone, and {str(error).rstrip('.')}. Set lpips_weights to a "
            f"file that every worker can read, such as https://download.pytorch.org/models/{ALEXNET} once you have "
            f"downloaded it, or to {LPIPS_MODEL} for VGG-16 from huggingface.co."
        ) from None
    return lambda first, second: lpips(first, second).mean()
