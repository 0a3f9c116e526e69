# The thesis' conditional autoencoder with consistency training.
method: thesis-cae
