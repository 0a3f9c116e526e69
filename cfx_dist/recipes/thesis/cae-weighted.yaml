# thesis/cae with α = 0.67. Swap the two weights for α = 0.33.
method: thesis-cae
reconstruction_weight: 0.33
consistency_weight: 0.67
