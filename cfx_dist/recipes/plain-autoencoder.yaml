# The small autoencoder that guides prototype-search.
method: plain-autoencoder
