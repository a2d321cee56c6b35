"""Classifies the PyTorch ops that the recorder sees, by what a replay has to do for them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_private import aliased_arguments


class OpKind(enum.Enum):
    ALLOCATION = enum.auto()  # replayed without the dispatcher
    VIEW = enum.auto()  # replayed only if an op takes the view; a kernel gets an offset to an address
    METADATA = enum.auto()  # its answer is the same in each replay, so it is left out
    CAST = enum.auto()  # a call, which may have a faster spelling
    CALL = enum.auto()


# An entry below is an ATen op's name, which covers all its overloads, or "name.overload".
_ATEN_OPS = {
    OpKind.ALLOCATION: {
        "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
    },
    # Only the views that change nothing but sizes, strides and the storage offset.
    OpKind.VIEW: {
        "_reshape_alias", "alias", "as_strided", "diagonal", "expand", "permute", "select", "slice", "split",
        "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unsqueeze", "view.default",
    },
    OpKind.METADATA: {"can_cast", "is_same_size", "promote_types", "result_type"},
    OpKind.CAST: {"_to_copy"},
}  # fmt: skip
#: Ops whose Python binding takes the arguments of their schema. It has less CPU overhead than `torch.ops`.
_PYTHON_BINDINGS = {
    "add.Tensor", "add.out", "add_.Tensor", "addmm", "addmm_", "bmm", "cat.default", "cat.out",
    "clone.default", "copy_.default", "detach", "fill_.Scalar", "mm", "mul.Tensor", "mul.out", "mul_.Tensor",
    "sum.IntList_out", "sum.dim_IntList", "zero_",
}  # fmt: skip


class OpInfo(NamedTuple):
    kind: OpKind
    function: Callable[..., Any]  # the fastest way to call the op
    aliased: frozenset[int | str]  # the arguments that it writes to or returns a view of
    pure: bool  # whether a replay may skip it when nothing uses its result
    why_unreplayable: str | None


@functools.cache
def _info_of(op: Any) -> OpInfo:
    name, reason = str(op).split(".")[1], None
    spellings = {name, op.__name__} if op.namespace == "aten" else set()
    if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
        reason = f"{op} reads a value on the host"
    elif torch.Tag.inplace_view in op.tags:
        reason = f"{op} sets a tensor's layout"
    kind = next((kind for kind, names in _ATEN_OPS.items() if spellings & names), OpKind.CALL)
    function = getattr(Tensor if name.endswith("_") else torch, name) if spellings & _PYTHON_BINDINGS else op
    return OpInfo(kind, function, aliased_arguments(op), op.is_view, reason)


def classify(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[OpInfo, Sequence[Any], dict[str, Any]]:
    """How to replay this call of an `OpOverload`, and the args and kwargs that `OpInfo.function` takes."""
    info = _info_of(op)
    if info.kind is OpKind.CAST and len(kwargs) == 1 and kwargs.get("dtype", args[0].dtype) != args[0].dtype:
        return info._replace(function=Tensor.to), (args[0], kwargs["dtype"]), {}
    if op is torch.ops.aten.as_strided.default and len(args) > 3:
        # That offset is absolute, and the inputs of a replay may start elsewhere in their storage.
        info = info._replace(why_unreplayable="as_strided is given an offset into a storage")
    return info, args, kwargs
