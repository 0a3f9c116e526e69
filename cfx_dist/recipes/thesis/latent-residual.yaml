# A conditional residual on latents. Its classifier is a thesis/latent-classifier run.
method: thesis-latent
design: residual
