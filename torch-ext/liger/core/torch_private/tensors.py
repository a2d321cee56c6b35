"""The internals of tensors: version counters, storages, subclasses, and ops that have no public name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from .dispatcher import without_torch_function

# Subclasses

#: The tensor types that do not override any op's arithmetic.
PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor)


def is_meta_or_fake(x: Tensor) -> bool:
    """Whether `x` is a meta tensor or a fake tensor."""
    return x.is_meta or isinstance(x, FakeTensor)


def tensor_without_memory(
    cls: Any, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype,
    device: torch.device, message: str,
) -> Any:  # fmt: skip
    """An instance of the wrapper subclass `cls`. Asking for its data pointer raises `message`.

    By default C++ code would get a null pointer.
    """
    tensor = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)
    with without_torch_function():
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)
    return tensor


def map_instances(cls: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of nested lists, tuples and dictionaries, with `function` applied to each instance of `cls`."""
    return torch.utils._pytree.tree_map_only(cls, function, tree)


# Detecting writes


def version_of(tensor: Tensor) -> int:
    """The version counter: how often the tensor, or a view of it, has been modified in place."""
    return tensor._version


def version_if_known(x: Tensor) -> int | None:
    """The version counter; or None for an inference tensor, which has none, and under `torch.compile`."""
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


def watch_for_writes(tensor: Tensor) -> None:
    """Marks the tensor's storage as copy-on-write, if its allocator allows that.

    PyTorch removes the mark when anyone asks for a mutable data pointer. Unlike the version counter, that
    catches `tensor.data += ...`. Nothing shares the storage, so the write copies nothing. The mark misses a
    write through a pointer that was taken earlier, and CUDA's foreach ops and fused optimizers, which ask
    only for a const pointer.
    """
    with suppress(RuntimeError):
        torch._lazy_clone(tensor.detach())


#: Whether the mark of `watch_for_writes` is still there.
is_unwritten: Callable[[Tensor], bool] = torch._C._is_cow_tensor

# Views and allocations

#: `(tensor, size, stride, added offset)` gives a view that autograd does not track as one.
untracked_view = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
#: By device type. `(size, stride, dtype)` allocates on the current device without the dispatcher, as
#: Inductor's generated code does.
BARE_ALLOCATORS = {
    "cpu": torch._C._dynamo.guards._empty_strided_cpu,  # type: ignore[attr-defined]
    "cuda": torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
}


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def non_owning_alias(tensor: Tensor) -> Tensor:
    """A tensor on the same memory that does not keep that memory allocated."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


# Ops

#: `(targets, sources)` copies each source to its target. Dense tensors of one dtype take a single launch.
copy_each = torch._foreach_copy_
#: The FP8 GEMM.
scaled_mm = torch._scaled_mm


def assert_on_device(condition: Tensor, message: str) -> None:
    """A device-side assertion, which needs no host sync."""
    torch._assert_async(condition, message)
