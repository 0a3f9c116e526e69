# The same generator on a frozen autoencoder, which is trained first unless you name one.
method: image-residual
