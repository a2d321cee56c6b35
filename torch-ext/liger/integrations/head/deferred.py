"""What has been done to a head's logits so far, as a graph whose values are computed at the first read.

A `Node` stands for dense memory that does not exist yet, with the classes innermost. A `View` is a tensor's
shape, strides and offset in one. So slices, transposes and reshapes need no code of their own: the same
strides pick the logits for a reader, and the hidden states' rows for a fused loss.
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
from .lazy_logits import Finish, LazyLogits, Step
from .operands import Head


class Recipe(NamedTuple):
    """Logits of shape (rows, classes), in terms of the head's operands."""

    call: HeadCall
    steps: tuple[Step, ...]
    classes: range
    #: From a tensor with a row for each token of the call, to one with a row for each of ours.
    pick: Callable[[Tensor], Tensor] = lambda tokens: tokens
    #: What was added to each class, on the scale of the head's own bias.
    added: Tensor | None = None
    #: None for logits. After a log-softmax, what the log-probabilities were multiplied by.
    log_prob_factor: float | None = None

    def finish(self) -> Finish | None:
        return LazyLogits(self.call, self.steps).scale_and_softcap()

    def operands(self, head: Head) -> Head:
        """Those of a head that gives these logits, before its scale and softcap."""

        def rows(x: Tensor) -> Tensor:
            return self.pick(x.reshape(-1, x.shape[-1]))

        def columns(x: Tensor) -> Tensor:
            return x if len(x) == len(self.classes) else x[self.classes.start : self.classes.stop]

        bias = None if head.bias is None else columns(head.bias)
        if self.added is not None:
            added = self.added.to(head.weight.device, wide_dtype(head.weight.dtype))
            bias = added if bias is None else bias + added
        low_rank = head.low_rank and (rows(head.low_rank[0]), columns(head.low_rank[1]))
        return Head(rows(head.hidden), columns(head.weight), bias, low_rank)


class Node:
    def __init__(self, shape: Sequence[int], sources: Sequence[View] = ()) -> None:
        self.shape, self.sources = tuple(shape), tuple(sources)
        self.calls: set[HeadCall] = {call for source in sources for call in source.node.calls}
        self.tensor: Tensor | None = None
        self.wants_gradient = False  # someone has hooked it, so no loss may bypass it
        self._copies: weakref.WeakSet[Node] = weakref.WeakSet()
        for source in sources:
            source.node._copies.add(self)

    def _compute(self) -> Tensor:
        raise NotImplementedError

    def _recipe(self, view: View, dim: int) -> Recipe | None:
        raise NotImplementedError

    def values(self) -> Tensor:
        if self.tensor is None:
            self.tensor, self.sources = self._compute().contiguous(), ()
        return self.tensor

    def read(self) -> Tensor:
        """The values, for someone who may write to them. The copies that are owed are taken first."""
        values = self.values()
        for copy in list(self._copies):
            copy.values()
        return values

    def is_unread(self) -> bool:
        return self.tensor is None and all(source.node.is_unread() for source in self.sources)


class View(NamedTuple):
    node: Node
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, values: Tensor) -> Tensor:
        return values.as_strided(self.shape, self.strides, self.offset)

    def permuted(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(sizes[i] for i in order) for sizes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def recipe(self, dim: int = -1) -> Recipe | None:
        """With the classes along `dim` and the other dimensions flat. None if no fused head gives these."""
        if self.node.tensor is not None or self.node.wants_gradient or 0 in self.shape or not self.shape:
            return None
        return self.node._recipe(self, dim % len(self.shape))

    def within(self, whole: Recipe | None, dim: int) -> Recipe | None:
        """Our recipe, from that of the whole node."""
        if whole is None:
            return None
        width, count = len(whole.classes), self.shape[dim]
        tokens = [pair for i, pair in enumerate(zip(self.shape, self.strides)) if i != dim and pair[0] > 1]
        row, column = divmod(self.offset, width)
        if self.strides[dim] != 1 or column + count > width or any(step % width for _, step in tokens):
            return None
        if count != width and whole.log_prob_factor is not None:
            return None

        def pick(x: Tensor) -> Tensor:
            x = whole.pick(x).contiguous()
            size = x.shape[1]
            shape, strides = [n for n, _ in tokens], [step // width * size for _, step in tokens]
            picked = x.as_strided([*shape, size], [*strides, 1], x.storage_offset() + row * size)
            return x if picked.numel() == x.numel() and picked.is_contiguous() else picked.reshape(-1, size)

        some = slice(column, column + count)
        added = None if whole.added is None else whole.added[some]
        return whole._replace(classes=whole.classes[some], pick=pick, added=added)


class Gradient:
    """Takes a gradient of the head's logits back to its operands. It does not keep the logits alive."""

    def __init__(self, lazy: LazyLogits) -> None:
        self.call, self.steps = lazy.call.detached(), lazy.steps
        self.original = lazy.call
        self.edge: Any = None

    def compute_logits(self) -> Tensor:
        logits = LazyLogits(self.call, self.steps).computed()
        if logits.requires_grad:
            self.edge = torch.autograd.graph.get_gradient_edge(logits)
        return logits.detach()

    def without_upstream(self, needs: Sequence[bool]) -> list[Tensor | None]:
        """Logits that were only stacked with those of a fused loss get zeros, as they would from PyTorch."""
        zeros = self.original.is_behind_loss and not self.original.fused
        tensors: Any = self.call.operands.tensors
        return [torch.zeros_like(x) if zeros and need else None for x, need in zip(tensors, needs)]

    def of_operands(self, upstream: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        if self.edge is None:
            self.compute_logits()
        leaves: Any = [x for x, need in zip(self.call.operands.tensors, needs) if need]
        retain = torch_private.retains_graph()
        found = iter(torch.autograd.grad([self.edge], leaves, [upstream], retain_graph=retain))
        return [next(found) if need else None for need in needs]


class Root(Node):
    """The result of the head, after the steps that `lazy` has recorded."""

    def __init__(self, lazy: LazyLogits) -> None:
        super().__init__(lazy.shape)
        self.lazy, self.gradient, self.calls = lazy, Gradient(lazy), {lazy.call}

    def _compute(self) -> Tensor:
        return self.gradient.compute_logits()

    def _recipe(self, view: View, dim: int) -> Recipe | None:
        return view.within(Recipe(self.lazy.call, self.lazy.steps, range(self.shape[-1])), dim)


class _Computed(Node):
    """`operation` of the sources' values."""

    def __init__(
        self, shape: Sequence[int], sources: Sequence[View], operation: Callable[..., Tensor]
    ) -> None:
        super().__init__(shape, sources)
        self.operation = operation

    def _compute(self) -> Tensor:
        values = [source.of(source.node.values()) for source in self.sources]
        with torch.inference_mode(all(call.inference for call in self.calls)), torch.no_grad():
            return self.operation(*values).contiguous()


class Copy(_Computed):
    """Made from one view, row by row. `amend` does to its recipe what `operation` does to its values."""

    def __init__(
        self,
        shape: Sequence[int],
        source: View,
        operation: Callable[[Tensor], Tensor],
        amend: Callable[[Recipe], Recipe | None],
    ) -> None:
        super().__init__(shape, [source], operation)
        self.amend = amend

    def _recipe(self, view: View, dim: int) -> Recipe | None:
        before = self.sources[0].recipe()
        return view.within(before and self.amend(before), dim)


class Concatenation(_Computed):
    """Of several heads' logits, along a dimension of tokens. A view inside one part has a recipe."""

    def __init__(self, parts: Sequence[Copy], dim: int) -> None:
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        super().__init__(shape, [dense_view(part) for part in parts], lambda *values: torch.cat(values, dim))
        self.dim = dim

    def _recipe(self, view: View, dim: int) -> Recipe | None:
        # In memory the parts take turns, and each turn of all of them is one period.
        period, start = math.prod(self.shape[self.dim :]), 0
        turn, first = divmod(view.offset, period)
        last = first + sum((n - 1) * step for n, step in zip(view.shape, view.strides) if step % period)
        for part in (source.node for source in self.sources):
            length = math.prod(part.shape[self.dim :])
            if start <= first and last < start + length:
                strides = tuple(step if step % period else step // period * length for step in view.strides)
                return View(part, view.shape, strides, turn * length + first - start).recipe(dim)
            start += length
        return None


def dense_view(node: Node) -> View:
    strides = tuple(math.prod(node.shape[i + 1 :]) for i in range(len(node.shape)))
    return View(node, node.shape, strides, 0)
