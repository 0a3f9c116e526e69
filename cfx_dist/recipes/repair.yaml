# A copy of the classifier, fine-tuned so that the named findings of an audit no longer move it.
method: repair
