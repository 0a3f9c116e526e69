# thesis/cae with LPIPS on its reconstructions. Needs AlexNet's or VGG's weights.
method: thesis-cae
perceptual_weight: 0.1
