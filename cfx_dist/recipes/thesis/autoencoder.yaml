# The thesis' autoencoder, with a flat latent.
method: thesis-autoencoder
