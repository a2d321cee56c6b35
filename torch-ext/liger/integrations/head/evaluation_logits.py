"""Lazy logits as a `Tensor`, for evaluation: trainers pad, gather and detach only what is one.

They have no gradient to lose. In training a subclass would hide the graph from DDP and FSDP, and
the compiler could not make one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .lazy_logits import LazyLogits

# What libraries ask of any output. The empty tensor underneath knows the answers.
_METADATA = {
    Tensor.dim,
    Tensor.size,
    Tensor.numel,
    Tensor.is_floating_point,
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda")
    ),
}


class EvaluationLogits(Tensor):
    lazy: LazyLogits

    def __new__(cls, lazy: LazyLogits) -> EvaluationLogits:
        logits = Tensor._make_wrapper_subclass(cls, lazy.shape, dtype=lazy.dtype, device=lazy.device)
        logits.lazy = lazy
        return logits

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        if function is Tensor.float:  # accelerate calls it on every output
            return as_tensor(args[0].lazy.float())
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda logits: logits.lazy.compute(), (args, kwargs or {}))
        return function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.lazy.compute().__reduce_ex__(protocol)


def as_tensor(logits: LazyLogits | Tensor) -> Tensor:
    if isinstance(logits, Tensor):
        return logits
    return EvaluationLogits(logits) if logits.tensor is None else logits.tensor
