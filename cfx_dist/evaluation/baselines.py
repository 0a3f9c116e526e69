"""What a generator is compared with: two controls that must fail the verdict, and Latent Shift."""

from functools import partial

import torch
from torch import Tensor

from cfx_dist.classifiers.frozen import value_and_gradient
from cfx_dist.data.transforms import to_float
from cfx_dist.errors import UserError
from cfx_dist.methods.base import Generator, Task
from cfx_dist.methods.targets import gather
from cfx_dist.nets.autoencoder import Autoencoder


class Baseline(Generator):
    """Is asked for the same targets as the generator that it is compared with. `real` holds uint8 training images."""

    def __init__(self, task: Task, rival: Generator, real: Tensor) -> None:
        super().__init__(task)
        self.targets = rival.targets

    def shortfall(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor) -> Tensor:
        """How far the log-odds of `x` still have to go: negative once they are past the target."""
        return gather((t1 - t0).sign() * (t1 - self.classifier(x)), output)


def _each(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


class PixelAttack(Baseline):
    """Steps of one grey level along the sign of the gradient, until the classifier is 95% sure of the target."""

    STEPS, SURE = 40, 2.944

    def edit(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor) -> Tensor:
        attacked, t1 = x.clone(), t1.clamp(-self.SURE, self.SURE)
        rows = torch.arange(len(x), device=x.device)
        for _ in range(self.STEPS):
            shortfall = partial(self.shortfall, t0=t0[rows], t1=t1[rows], output=output[rows])
            gap, slope = value_and_gradient(shortfall, attacked[rows])
            rows, slope = rows[gap > 0], slope[gap > 0]
            if not len(rows):
                break
            attacked[rows] -= slope.sign() / 255
            attacked = attacked.clamp(0, 1) if x.ndim == 4 else attacked
        return attacked - x


class Swap(Baseline):
    """Replaces the image by a real one whose log-odds are near the target."""

    def __init__(self, task: Task, rival: Generator, real: Tensor) -> None:
        super().__init__(task, rival, real)
        self.real = to_float(real)
        with torch.no_grad():
            self.log_odds = torch.cat([self.classifier(part) for part in self.real.split(64)])

    def edit(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor) -> Tensor:
        distance = (self.log_odds[:, output].T.sigmoid() - gather(t1, output).sigmoid()[:, None]).abs()
        jitter = torch.rand(distance.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
        return self.real[(distance + 0.05 * jitter).argmin(1)] - x


class LatentShift(Baseline):
    """Cohen et al. (2021): one gradient through the decoder, and a step along it that is bisected for each image."""

    GROWTHS, BISECTIONS, FIRST_STEP = 10, 8, 0.004

    def __init__(self, task: Task, rival: Generator, real: Tensor) -> None:
        super().__init__(task, rival, real)
        autoencoder = getattr(rival, "autoencoder", None)
        if not isinstance(autoencoder, Autoencoder):
            raise UserError("latent-shift uses the autoencoder of the first run. Name a `joint` run first.")
        self.autoencoder = autoencoder

    def edit(self, x: Tensor, t0: Tensor, t1: Tensor, output: Tensor) -> Tensor:
        z = self.autoencoder.encode(x)
        rebuilt = self.autoencoder.decode(z)

        def gap_at(latent: Tensor) -> Tensor:
            return self.shortfall((x + self.autoencoder.decode(latent) - rebuilt).clamp(0, 1), t0, t1, output)

        least, slope = value_and_gradient(gap_at, z)
        direction = -slope / _each(slope.flatten(1).square().mean(1).sqrt() + 1e-12, z)
        low, best = torch.zeros_like(least), torch.zeros_like(least)
        high = torch.full_like(least, torch.inf)
        for attempt in range(self.GROWTHS + self.BISECTIONS):
            growing = high.isinf()
            step = torch.where(growing, self.FIRST_STEP * 2 ** min(attempt, self.GROWTHS - 1), (low + high) / 2)
            gap = gap_at(z + _each(step, z) * direction)
            best, least = torch.where(gap.abs() < least, step, best), torch.minimum(gap.abs(), least)
            low, high = torch.where(gap > 0, step, low), torch.where(gap > 0, high, step)
        return self.autoencoder.decode(z + _each(best, z) * direction) - rebuilt


BASELINES: dict[str, type[Baseline]] = {
    "pixel-attack": PixelAttack,
    "swap": Swap,
    "latent-shift": LatentShift,
}
