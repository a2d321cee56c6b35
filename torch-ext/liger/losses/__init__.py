"""The objectives of preference tuning and RL, in plain PyTorch over log-probabilities.

The modules in `nn/` get each token's log-probability from the fused head, which never materialises the
logits, and pass it to these functions. Everything here is small, so autograd does the backward.
"""
