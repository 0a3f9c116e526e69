# Loss weights and latent size together. Give it 32 trials or more.
follow_weight: {low: 0.5, high: 10, log: true}
consistency_weight: {low: 0.3, high: 4, log: true}
gate_weight: {low: 0.05, high: 1.5, log: true}
edit_weight: {low: 0, high: 10}
latent_channels: {choices: [2, 4, 8, 16]}
latent_noise: {low: 0.1, high: 0.6}
