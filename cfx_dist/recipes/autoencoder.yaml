# The autoencoder alone, for image-residual or for the Latent Shift baseline.
method: autoencoder
