"""Losses fused with the LM head: a loss over `x @ weight.T` that never materialises all the logits.

    arguments.py   checks and autocast for the operands; the memory settings
    schedule.py    the order of the tokens, and skipping the ignored ones
    chunks.py      the chunk size, and the loop that calls a loss's step on each chunk of tokens
    products.py    a chunk's GEMMs: the logits, dX and dW

Each sub-package is one loss. It supplies the step, which turns a chunk's logits into their gradient.
"""
