# The thesis' conditional autoencoder with consistency training. The recipe for vector data.
method: thesis-cae
