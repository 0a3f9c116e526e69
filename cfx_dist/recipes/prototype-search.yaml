# Searches each image's pixels, guided by class prototypes (Van Looveren and Klaise). Slow, and not exported.
method: prototype-search
