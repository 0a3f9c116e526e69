"""LPIPS as a loss."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from cfx_dist.classifiers.pretrained import LPIPS_MODEL, Lpips
from cfx_dist.errors import UserError
from cfx_dist.methods.base import Task

ALEXNET = "alexnet-owt-7be5be79.pth"


def perceptual_loss(weights: str | None, task: Task) -> Callable[[Tensor, Tensor], Tensor]:
    """The mean LPIPS of two batches. A function and not a module, so that no checkpoint or DDP wrapper takes it in.

    `weights` is a file or a Hub id. Without one, AlexNet is looked for where torchvision keeps it.
    """
    if len(task.shape) == 1:
        raise UserError("perceptual_weight: LPIPS compares images, and data holds vectors. Set perceptual_weight=0.")
    source = weights or str(Path(torch.hub.get_dir(), "checkpoints", ALEXNET))
    try:
        if not weights and not Path(source).exists():
            raise UserError("AlexNet is not in torchvision's cache")
        lpips = Lpips(source, download=True).to(task.device)
    except UserError as error:
        raise UserError(
            f"lpips_weights: LPIPS needs a pretrained backbone, and {str(error).rstrip('.')}. Set lpips_weights to a "
            f"file that every worker can read, such as https://download.pytorch.org/models/{ALEXNET} once you have "
            f"downloaded it, or to {LPIPS_MODEL} for VGG-16 from huggingface.co."
        ) from None
    return lambda first, second: lpips(first, second).mean()
