"""What the losses over a vocabulary share: the logit transform, the online softmax, labels, and sharding."""
