# A classifier and an autoencoder with one encoder (Guyomard et al.), for prototype-search.
method: supervised-autoencoder
