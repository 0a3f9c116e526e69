# thesis/cae for your own vectors, with features and values standardised so that their units do not matter.
method: vector-cae
