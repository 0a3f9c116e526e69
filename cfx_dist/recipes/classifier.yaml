# A classifier to explain, if you have none yet: a small CNN, or any timm network.
method: classifier
