"""Whether a model's gradient says how its output depends on the image."""

from collections.abc import Callable

import torch
from torch import Tensor

SPARSE = 0.98


def gradient_problem(score: Callable[[Tensor], Tensor], x: Tensor) -> str | None:
    """`score` gives one number for each of the images `x`."""
    x = x.detach().clone().requires_grad_()
    with torch.enable_grad():
        scores = score(x)
        (gradient,) = torch.autograd.grad(scores.sum(), x, allow_unused=True) if scores.requires_grad else (None,)
    if gradient is None or not gradient.any():
        return "missing"
    if not gradient.isfinite().all():
        return "not finite"
    if (gradient == 0).float().mean() < SPARSE:
        return None
    # Rounding has no gradient, but a quantiser's scale has one, at the extreme pixels alone.
    with torch.no_grad():
        unseen, whole = ((score(dimmed) - scores).abs().sum() for dimmed in (x.where(gradient != 0, 0.9 * x), 0.9 * x))
    return "missing for pixels that change the output" if unseen > whole / 4 else None
