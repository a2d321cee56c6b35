"""`token_stats` and `log_probs_at`: each token's log-probability, entropy and more, through the LM head.

op.py              the public functions, and the autograd function that decides what forward precomputes
passes.py          the registered ops: one loop over the chunks for forward, and one for backward
statistics.py      a chunk's statistics and dlogits, from its logits
kernel.py          the sums for the entropy and the mean logit, with `reference.py`
support.py         log-probabilities normalised over a sampler's support
vocab_parallel.py  the vocabulary-parallel version
"""
