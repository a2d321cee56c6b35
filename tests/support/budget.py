"""The LM head's scratch budget: setting it in tokens per chunk, and measuring the memory really used."""

import gc
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from liger.core import registry
from liger.core.dispatch import backend, runs_kernels


def budget(inputs, tokens):
    """The `scratch_bytes` at which a chunk has that many tokens."""
    weights = [inputs[name] for name in ("weight", "teacher_weight") if name in inputs]
    working = backend(
        "cross_entropy" if len(weights) == 1 else "head.linear_divergence", weights[0]
    ).WORKING_BYTES
    return tokens * -(-len(weights[-1]) // 64) * 64 * (sum(w.itemsize for w in weights) + working)


class LiveLogits(TorchDispatchMode):
    """Tracks the peak bytes of live logit-sized tensors: new matrices at least as wide as the vocabulary."""

    def __init__(self, inputs):
        super().__init__()
        self.vocabulary = len(inputs["weight"])
        self.given = {t.untyped_storage().data_ptr() for t in inputs.values()}
        self.interpreted = inputs["x"].is_cpu and runs_kernels(inputs["x"])
        self.live, self.peak = {}, 0

    def __enter__(self):
        self.inside = mock.patch.object(registry, "_needs_dispatcher", lambda args, plain: args[0].is_meta)
        self.inside.start()  # bypass the dispatcher: a dispatch mode cannot see inside a custom op
        return super().__enter__()

    def __exit__(self, *exception):
        self.inside.stop()
        return super().__exit__(*exception)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self.interpreted and function == torch.ops.aten.new_empty.default and len(args[1]) == 2:
            gc.collect()  # the interpreter leaves a kernel's arguments in reference cycles
        result = function(*args, **(kwargs or {}))
        for t in () if function.is_view else tree_leaves(result):
            if isinstance(t, torch.Tensor) and t.dim() == 2 and t.shape[1] >= self.vocabulary:
                storage = t.untyped_storage()
                if storage.data_ptr() not in {*self.live, *self.given}:
                    self.live[storage.data_ptr()] = storage.nbytes()
                    weakref.finalize(storage, self.live.pop, storage.data_ptr())
        self.peak = max(self.peak, sum(self.live.values()))
        return result
