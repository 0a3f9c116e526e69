# The default generator: autoencoder, prior and gated residual, trained together.
method: joint
