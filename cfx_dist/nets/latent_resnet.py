"""The conditional network on the latent grid that both the prior and the residual are made of."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfx_dist.nets.autoencoder import conv3, zeroed

VALUES_PER_CELL = 8


class ModulatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(1, width, affine=False)
        self.modulation = zeroed(nn.Linear(2 * width, 2 * width))
        self.first, self.second = conv3(width, width), zeroed(conv3(width, width))

    def forward(self, h: Tensor, embedding: Tensor) -> Tensor:
        context = torch.cat([embedding, h.mean((2, 3)).tanh()], 1)
        scale, shift = self.modulation(context)[:, :, None, None].chunk(2, 1)
        return h + self.second(F.silu(self.first(F.silu(torch.addcmul(shift, self.norm(h), 1 + scale)))))


class LatentResNet(nn.Module):
    def __init__(self, latent_shape: tuple[int, int, int], conditions: int, outputs: int, width: int, blocks: int):
        super().__init__()
        channels, self.rows, self.columns = latent_shape
        self.embed = nn.Sequential(nn.Linear(conditions, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.stem = conv3(channels, width)
        self.position = nn.Parameter(0.1 * torch.randn(self.rows, self.columns, width))
        # The condition reaches each cell separately, so that it can switch on a feature that has a fixed place.
        self.cells = nn.Linear(width, self.rows * self.columns * VALUES_PER_CELL)
        self.repeats = width // VALUES_PER_CELL
        self.blocks = nn.ModuleList(ModulatedBlock(width) for _ in range(blocks))
        self.head = zeroed(nn.Conv2d(width, outputs, 1))

    def forward(self, u: Tensor, conditions: Tensor) -> Tensor:
        embedding = self.embed(conditions)
        cells = self.cells(embedding).view(-1, self.rows, self.columns, VALUES_PER_CELL)
        placed = torch.cat([cells] * self.repeats, 3) + self.position.to(cells.dtype)
        h = placed.permute(0, 3, 1, 2) + self.stem(u)
        for block in self.blocks:
            h = block(h, embedding)
        return self.head(F.silu(h)).float()
