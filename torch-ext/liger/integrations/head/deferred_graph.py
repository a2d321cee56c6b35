"""The graph of deferred ops on a head's logits. Its values are computed at the first read.

A `LogitsNode` stands for a contiguous buffer that does not exist yet, with the classes innermost. A
`StridedView` is a tensor's shape, strides and offset in such a buffer. So slices, transposes and reshapes
need no code of their own: the same strides select the logits for a reader, and the rows of the hidden states
for a fused loss. A `FusibleForm` is what that loss needs to know about a view.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import torch_private
from ...core.tensors import wide_dtype
from .call import HeadCall
from .lazy_logits import LazyLogits, LogitOp, ScaleAndSoftcap
from .saved_operands import HeadTensors


class FusibleForm(NamedTuple):
    """A (rows, classes) matrix of logits, expressed through the head's operands so that a loss can fuse."""

    call: HeadCall
    ops: tuple[LogitOp, ...]
    #: The slice of the vocabulary that is left.
    classes: range
    #: Maps a matrix with a row for each token of the call to one with a row for each row of these logits.
    select_rows: Callable[[Tensor], Tensor] = lambda tokens: tokens
    #: A vector that was added to the logits, divided by their scale so that it can join the head's bias.
    extra_bias: Tensor | None = None
    #: None for logits. After a log-softmax, the factor by which the log-probabilities were multiplied.
    log_prob_factor: float | None = None

    def scale_and_softcap(self) -> ScaleAndSoftcap | None:
        return LazyLogits(self.call, self.ops).scale_and_softcap()

    def operands(self, head: HeadTensors) -> HeadTensors:
        """The operands of a head that would produce exactly these logits, before its scale and softcap."""

        def rows(x: Tensor) -> Tensor:
            return self.select_rows(x.reshape(-1, x.shape[-1]))

        def columns(x: Tensor) -> Tensor:
            return x if len(x) == len(self.classes) else x[self.classes.start : self.classes.stop]

        bias = None if head.bias is None else columns(head.bias)
        if self.extra_bias is not None:
            extra_bias = self.extra_bias.to(head.weight.device, wide_dtype(head.weight.dtype))
            bias = extra_bias if bias is None else bias + extra_bias
        low_rank = head.low_rank and (rows(head.low_rank[0]), columns(head.low_rank[1]))
        return HeadTensors(rows(head.hidden), columns(head.weight), bias, low_rank)


class LogitsNode:
    """A buffer of logits that is computed on demand, from views of other nodes or by the head itself."""

    def __init__(self, shape: Sequence[int], sources: Sequence[StridedView] = ()) -> None:
        self.shape, self.sources = tuple(shape), tuple(sources)
        self.calls: set[HeadCall] = {call for source in sources for call in source.node.calls}
        self.tensor: Tensor | None = None
        self.wants_gradient = False  # someone has asked for its gradient, so no fused loss may bypass it
        self._dependents: weakref.WeakSet[LogitsNode] = weakref.WeakSet()
        for source in sources:
            source.node._dependents.add(self)

    def _compute(self) -> Tensor:
        raise NotImplementedError

    def _form_of(self, view: StridedView, dim: int) -> FusibleForm | None:
        """The fusible form of a view of this node, with the classes along `dim`, if it has one."""
        raise NotImplementedError

    def values(self) -> Tensor:
        """Compute the buffer, once, and let go of the sources."""
        if self.tensor is None:
            self.tensor, self.sources = self._compute().contiguous(), ()
        return self.tensor

    def read(self) -> Tensor:
        """The values, for a caller who may write to them. So dependent nodes are computed first."""
        values = self.values()
        for dependent in list(self._dependents):
            dependent.values()
        return values

    def is_unread(self) -> bool:
        return self.tensor is None and all(source.node.is_unread() for source in self.sources)


class StridedView(NamedTuple):
    node: LogitsNode
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def layout(self) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        """The arguments of `as_strided`."""
        return self.shape, self.strides, self.offset

    def of(self, values: Tensor) -> Tensor:
        """This view of the node's computed buffer."""
        return values.as_strided(*self.layout)

    def permuted(self, order: Sequence[int]) -> StridedView:
        shape, strides = (tuple(sizes[i] for i in order) for sizes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def fusible_form(self, dim: int = -1) -> FusibleForm | None:
        """With the classes along `dim` and the other dimensions flattened. None if no fused head gives it."""
        if self.node.tensor is not None or self.node.wants_gradient or 0 in self.shape or not self.shape:
            return None
        return self.node._form_of(self, dim % len(self.shape))

    def narrow_form(self, whole: FusibleForm | None, dim: int) -> FusibleForm | None:
        """This view's form, given that of its whole node.

        The view has to consist of whole rows, or of one contiguous range of classes from each row.
        """
        if whole is None:
            return None
        width, count = len(whole.classes), self.shape[dim]
        tokens = [pair for i, pair in enumerate(zip(self.shape, self.strides)) if i != dim and pair[0] > 1]
        row, column = divmod(self.offset, width)
        if self.strides[dim] != 1 or column + count > width or any(step % width for _, step in tokens):
            return None
        if count != width and whole.log_prob_factor is not None:
            return None

        def select_rows(x: Tensor) -> Tensor:
            x = whole.select_rows(x).contiguous()
            size = x.shape[1]
            shape, strides = [n for n, _ in tokens], [step // width * size for _, step in tokens]
            picked = x.as_strided([*shape, size], [*strides, 1], x.storage_offset() + row * size)
            return x if picked.numel() == x.numel() and picked.is_contiguous() else picked.reshape(-1, size)

        columns = slice(column, column + count)
        extra_bias = None if whole.extra_bias is None else whole.extra_bias[columns]
        return whole._replace(classes=whole.classes[columns], select_rows=select_rows, extra_bias=extra_bias)


class HeadGradient:
    """Backpropagates a gradient of the materialized logits to the head's operands.

    The logits are computed from detached operands, in an autograd graph of their own. This object holds only
    that graph, so the logits themselves can be freed before backward.
    """

    def __init__(self, lazy: LazyLogits) -> None:
        self.call, self.ops = lazy.call.detached(), lazy.ops
        self.original = lazy.call
        self.edge: torch.autograd.graph.GradientEdge | None = None  # where the logits' own graph starts

    def compute_logits(self) -> Tensor:
        logits = LazyLogits(self.call, self.ops).computed()
        if logits.requires_grad:
            self.edge = torch.autograd.graph.get_gradient_edge(logits)
        return logits.detach()

    def backward_without_gradient(self, needs: Sequence[bool]) -> list[Tensor | None]:
        """The operands' gradients when none reaches the logits, as after a fused loss: usually None.

        Logits that were only stacked with those of a fused loss give zeros, as they would in PyTorch.
        """
        zeros = self.original.precedes_fused_loss and not self.original.fused
        tensors: Any = self.call.operands.tensors
        return [torch.zeros_like(x) if zeros and need else None for x, need in zip(tensors, needs)]

    def backward(self, upstream: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        """The operands' gradients. `needs` says which of them are wanted."""
        if self.edge is None:
            self.compute_logits()
        leaves: Any = [x for x, need in zip(self.call.operands.tensors, needs) if need]
        edges: Any = [self.edge]
        retain = torch_private.retains_graph()
        found = iter(torch.autograd.grad(edges, leaves, [upstream], retain_graph=retain))
        return [next(found) if need else None for need in needs]


class HeadNode(LogitsNode):
    """The head's output, after the ops that `lazy` has recorded."""

    def __init__(self, lazy: LazyLogits) -> None:
        super().__init__(lazy.shape)
        self.lazy, self.gradient, self.calls = lazy, HeadGradient(lazy), {lazy.call}

    def _compute(self) -> Tensor:
        return self.gradient.compute_logits()

    def _form_of(self, view: StridedView, dim: int) -> FusibleForm | None:
        return view.narrow_form(FusibleForm(self.lazy.call, self.lazy.ops, range(self.shape[-1])), dim)


class _DerivedNode(LogitsNode):
    """A node whose values are `operation` of its sources' values."""

    def __init__(
        self, shape: Sequence[int], sources: Sequence[StridedView], operation: Callable[..., Tensor]
    ) -> None:
        super().__init__(shape, sources)
        self.operation = operation

    def _compute(self) -> Tensor:
        values = [source.of(source.node.values()) for source in self.sources]
        with torch.inference_mode(all(call.inference for call in self.calls)), torch.no_grad():
            return self.operation(*values).contiguous()


class RowwiseNode(_DerivedNode):
    """Computed row by row from one view. `update_form` does to a form what `operation` does to values."""

    def __init__(
        self,
        shape: Sequence[int],
        source: StridedView,
        operation: Callable[[Tensor], Tensor],
        update_form: Callable[[FusibleForm], FusibleForm | None],
    ) -> None:
        super().__init__(shape, [source], operation)
        self.update_form = update_form

    def _form_of(self, view: StridedView, dim: int) -> FusibleForm | None:
        before = self.sources[0].fusible_form()
        return view.narrow_form(before and self.update_form(before), dim)


class ConcatNode(_DerivedNode):
    """Logits concatenated along a token dimension. Only a view that lies inside one part can be fused."""

    def __init__(self, parts: Sequence[RowwiseNode], dim: int) -> None:
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        super().__init__(shape, [dense_view(part) for part in parts], lambda *values: torch.cat(values, dim))
        self.dim = dim

    def _form_of(self, view: StridedView, dim: int) -> FusibleForm | None:
        # In memory the parts are interleaved: each index of the outer dimensions holds one run of every part.
        # `period` is the length of those runs together.
        period, start = math.prod(self.shape[self.dim :]), 0
        turn, first = divmod(view.offset, period)
        last = first + sum((n - 1) * step for n, step in zip(view.shape, view.strides) if step % period)
        for part in (source.node for source in self.sources):
            length = math.prod(part.shape[self.dim :])
            if start <= first and last < start + length:
                strides = tuple(step if step % period else step // period * length for step in view.strides)
                return StridedView(part, view.shape, strides, turn * length + first - start).fusible_form(dim)
            start += length
        return None


def dense_view(node: LogitsNode) -> StridedView:
    """The contiguous view of a whole node."""
    strides = tuple(math.prod(node.shape[i + 1 :]) for i in range(len(node.shape)))
    return StridedView(node, node.shape, strides, 0)
