"""The papers' classifiers, by the name that a run stores as `network`."""

from collections.abc import Sequence

from torch import Tensor, nn

from cfx_dist.nets import slides, thesis

PUBLISHED_NETWORKS = ("thesis", "thesis-latent", "supervised-autoencoder")


class OnLatent(nn.Module):
    """An MLP on an autoencoder's latents. It takes images, or latents [N, L] that are at hand already."""

    def __init__(self, autoencoder: thesis.Codec, hidden: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.autoencoder, self.head = autoencoder, thesis.mlp(autoencoder.latent_size, *hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x if x.ndim == 2 else self.autoencoder.encode(x))


def published_network(name: str, shape: Sequence[int], outputs: int, latent_size: int | None) -> nn.Module:
    if name == "thesis":
        return thesis.encoder(shape, outputs)
    if name == "thesis-latent":
        return OnLatent(thesis.autoencoder(shape, latent_size or 256).freeze(), (100, 50), outputs)
    return OnLatent(slides.autoencoder(shape, latent_size), (256,), outputs)
