"""Pixels on the device: conversion, and random changes drawn from torch's generator."""

import torch
from torch import Tensor
from torch.nn import functional as F

SHIFT, ZOOM, TURN = 0.06, 0.08, 0.08


def to_float(images: Tensor) -> Tensor:
    """uint8 [N, H, W, C] to float32 [N, C, H, W] in [0, 1]. Vectors pass through."""
    return images.permute(0, 3, 1, 2).float() / 255 if images.ndim == 4 else images


def to_bytes(x: Tensor) -> Tensor:
    """The inverse of `to_float`, rounding to the nearest level."""
    return (x * 255).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1) if x.ndim == 4 else x


def warp(x: Tensor) -> Tensor:
    """A small affine warp of half of the images. The rest stay sharp, as real ones are."""
    right, down, zoom, turn, chosen = torch.rand(5, len(x), device=x.device) * 2 - 1
    cos, sin = (1 + ZOOM * zoom) * torch.cos(TURN * turn), (1 + ZOOM * zoom) * torch.sin(TURN * turn)
    matrix = torch.stack([cos, -sin, SHIFT * right, sin, cos, SHIFT * down], 1).view(-1, 2, 3)
    grid = F.affine_grid(matrix, list(x.shape), align_corners=False)
    warped = F.grid_sample(x, grid, padding_mode="border", align_corners=False)
    return torch.where(chosen.view(-1, 1, 1, 1) > 0, warped, x)


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian blur of each image by its own `sigma` [N], in pixels."""

    def kernel(length: int) -> Tensor:
        places = torch.arange(length, device=x.device)
        distance = (places[:, None] - places) / sigma.clamp(min=1e-3).view(-1, 1, 1, 1)
        weights = torch.exp(-0.5 * distance.square().clamp(max=60))  # the clamp keeps slow denormals out
        return weights / weights.sum(-1, keepdim=True)

    return kernel(x.shape[2]) @ x @ kernel(x.shape[3]).mT


def dilate(mask: Tensor, pixels: int) -> Tensor:
    """For masks from 0 to 1. Pooling is several times slower on a CPU."""
    for _ in range(pixels):
        wide = F.pad(mask, (1, 1, 1, 1))
        rows = wide[..., :-2, :].maximum(wide[..., 1:-1, :]).maximum(wide[..., 2:, :])
        mask = rows[..., :-2].maximum(rows[..., 1:-1]).maximum(rows[..., 2:])
    return mask


def inpaint(x: Tensor, mask: Tensor) -> Tensor:
    """`x` with `mask` filled in from its surroundings, by push-pull (Gortler et al., 1996)."""
    known = 1 - mask
    pyramid = [(x * known, known)]
    while max(known.shape[2:]) > 1:
        total, known = (F.avg_pool2d(level, 2, ceil_mode=True) for level in pyramid[-1])
        pyramid.append((total, known))
    filled = pyramid[-1][0] / known.clamp(min=1e-6)
    for total, known in reversed(pyramid[:-1]):
        filled = total + (1 - known) * F.interpolate(filled, known.shape[2:], mode="bilinear")
    return filled
