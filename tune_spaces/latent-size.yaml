# How much the latent grid holds.
latent_channels: {choices: [2, 4, 8, 16]}
latent_noise: {low: 0.1, high: 0.6}
