# An MLP on the latents of thesis/autoencoder, for the two latent generators to explain.
method: thesis-latent-classifier
