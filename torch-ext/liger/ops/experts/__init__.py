"""The experts of a mixture-of-experts (MoE) layer, as grouped GEMMs with no host sync.

op.py         the public function and the two autograd functions
passes.py     the registered ops: routing, and each of the two projections forward and backward
kernel.py     the kernels around the GEMMs: routing, gather, activation and combine
reference.py  the same in plain PyTorch, with the types and the row layout
"""
