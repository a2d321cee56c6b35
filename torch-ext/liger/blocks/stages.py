"""The steps of a planned layer whose backward is written by hand.

A stage names its tensors by *slot*: a key in `values`, and for their gradients in `grads`. It runs with grad
mode off, and takes a gradient in any dtype. `segment.py` runs a list of stages as one autograd function.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from ..ops.attention import op as attention
from ..ops.glu import op as glu
from ..ops.norm import op as norm
from ..ops.norm_rope import op as norm_rope
from ..ops.rope import op as rope
from ..ops.rope.reference import Turn
from . import projection
from .norms import NormRecipe
from .projection import Group, Projection
from .rotation import Rotation

Values = dict[int, Any]
#: What is left of a backward that has to wait until its input has been computed again.
Rest = Optional[Callable[[], None]]


class Pass(NamedTuple):
    """What a stage is told about the pass that it runs in."""

    autocast: torch.dtype | None
    tracked: Collection[int]  # the slots that need a gradient
    wanted: Collection[int]  # the outputs that something reads; in backward, those to compute again
    totals: Mapping[int, Tensor] = {}  # in backward, the `.grad`s that a weight's gradient may be added to


class Stage:
    @property
    def inputs(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[int, ...]:
        raise NotImplementedError

    def saves(self) -> tuple[int, ...]:
        """The slots that its backward reads."""
        return ()

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        """Fills its outputs, and returns what else its backward needs."""
        raise NotImplementedError

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        """Takes its outputs' gradients out of `grads`, where at least one is, and adds its inputs'."""
        raise NotImplementedError


def _give(grads: Values, slot: int | None, gradient: Tensor | None, p: Pass) -> None:
    if gradient is not None and slot is not None and slot in p.tracked:
        grads[slot] = grads[slot] + gradient if slot in grads else gradient


def _rows(x: Tensor) -> Tensor:
    return x[None] if x.dim() == 1 else x.flatten(0, -2)


def _shapes_if_broadcast(like: Tensor, *shapes: Sequence[int]) -> list[Tensor]:
    """Empty tensors of bools that carry the operands' shapes to backward, if those differ."""
    return (
        [] if shapes[0] == shapes[1] else [like.new_empty((0, *shape), dtype=torch.bool) for shape in shapes]
    )


def _through_sum(gradient: Tensor, shapes: Sequence[Tensor]) -> list[Tensor]:
    return [gradient.sum_to_size(t.shape[1:]) for t in shapes] if shapes else [gradient, gradient]


@dataclass(frozen=True)
class _OneToOne(Stage):
    x: int
    y: int

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.x,)

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.y,)


@dataclass(frozen=True)
class Scale(_OneToOne):
    factor: float

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        values[self.y] = values[self.x] * self.factor
        return []

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        _give(grads, self.x, grads.pop(self.y) * self.factor, p)
        return None


class Features(NamedTuple):
    """The dimensions after the tokens': (width,) or (heads, head size)."""

    sizes: tuple[int, ...]
    heads_first: bool = False  # (batch, heads, tokens, head size)


def _rearranged(x: Tensor, before: Features, after: Features) -> Tensor:
    x = x.transpose(1, 2) if before.heads_first else x
    x = x.reshape(*x.shape[: -len(before.sizes)], *after.sizes)
    return x.transpose(1, 2) if after.heads_first else x


@dataclass(frozen=True)
class Rearrange(_OneToOne):
    """Cuts the features into heads, or joins them."""

    before: Features
    after: Features

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        values[self.y] = _rearranged(values[self.x], self.before, self.after)
        return []

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        _give(grads, self.x, _rearranged(grads.pop(self.y), self.after, self.before), p)
        return None


class Columns(NamedTuple):
    start: int
    stop: int
    y: int


@dataclass(frozen=True)
class Split(Stage):
    """Parts of a packed projection's output, in order and without overlap."""

    x: int
    width: int
    parts: tuple[Columns, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.x,)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(part.y for part in self.parts)

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        for start, stop, y in self.parts:
            values[y] = values[self.x][..., start:stop]
        return []

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        found = [(start, stop, grads.pop(y)) for start, stop, y in self.parts if y in grads]
        like, pieces, reached = found[0][2], [], 0
        for start, stop, gradient in [*found, (self.width, self.width, None)]:
            pieces += [like.new_zeros((*like.shape[:-1], start - reached))] if start > reached else []
            pieces += [] if gradient is None else [gradient]
            reached = stop
        _give(grads, self.x, torch.cat(pieces, -1), p)
        return None


@dataclass(frozen=True)
class Add(Stage):
    a: int
    b: int
    y: int

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.a, self.b)

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.y,)

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        a, b = values[self.a], values[self.b]
        values[self.y] = a + b
        return _shapes_if_broadcast(a, a.shape, b.shape)

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        for slot, gradient in zip(self.inputs, _through_sum(grads.pop(self.y), kept)):
            _give(grads, slot, gradient, p)
        return None


class Regenerating(Stage):
    """Its output `y` is never kept for a projection's gradient: its backward kernel writes it again."""

    y: int

    def again(self, values: Values) -> Tensor:
        """`y` from the slots that it saves, for when its backward does not run."""
        raise NotImplementedError


@dataclass(frozen=True)
class Normalize(Regenerating):
    """A norm of `x`. With `add`, the same kernel first forms `x` as that sum.

    In backward it also adds the gradient that `x` has got from elsewhere, which is the residual stream's.
    """

    x: int
    y: int
    weight: int
    bias: int
    recipe: NormRecipe
    add: Add | None = None

    @property
    def inputs(self) -> tuple[int, ...]:
        return (*((self.x,) if self.add is None else self.add.inputs), self.weight, self.bias)

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.y,) if self.add is None else (self.y, self.x)

    def saves(self) -> tuple[int, ...]:
        return (self.x, self.weight, self.bias)

    def of(self, values: Values, dtype: torch.dtype) -> norm.Norm:
        return self.recipe.of(values[self.weight], values[self.bias], dtype)

    def again(self, values: Values) -> Tensor:
        x = values[self.x]
        n = self.of(values, x.dtype)
        return norm.forward(x, None, n.weight, n.bias, n.settings(x, x.dtype))[0]

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        if self.add is not None and values[self.add.a].shape == values[self.add.b].shape:
            a, b = values[self.add.a], values[self.add.b]
            dtype = torch.promote_types(a.dtype, b.dtype)
            n = self.of(values, dtype)
            values[self.y], values[self.x] = norm.forward(b, a, n.weight, n.bias, n.settings(b, dtype))
            return []
        kept = [] if self.add is None else self.add.forward(values, p)
        values[self.y] = self.again(values)
        return kept

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        if self.y in grads:
            x = values[self.x]
            n = self.of(values, x.dtype)
            sources = (self.x,) if self.add is None else self.add.inputs
            needs_dx = any(slot in p.tracked for slot in sources)
            needs = [needs_dx, self.weight in p.tracked, self.bias in p.tracked, self.y in p.wanted]
            passing = grads.pop(self.x) if self.x in grads else None
            dx, dweight, dbias, y = norm.backward(
                x, n.weight, n.bias, grads.pop(self.y), passing, n.settings(x, x.dtype), needs
            )
            for slot, gradient in ((self.x, dx), (self.weight, dweight), (self.bias, dbias)):
                _give(grads, slot, gradient, p)
            if y is not None:
                values[self.y] = y
        if self.add is not None and self.x in grads:
            self.add.backward(values, grads, kept, p)
        return None


@dataclass(frozen=True)
class Gate(Regenerating):
    """act(gate) * up. Without `up`, `gate` holds both."""

    gate: int
    up: int | None
    y: int
    activation: str

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.gate,) if self.up is None else (self.gate, self.up)

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.y,)

    def saves(self) -> tuple[int, ...]:
        return self.inputs

    def _operands(self, values: Values) -> tuple[Tensor, Tensor | None]:
        if self.up is None:
            return values[self.gate], None
        dtype = torch.promote_types(values[self.gate].dtype, values[self.up].dtype)
        return values[self.gate].to(dtype), values[self.up].to(dtype)

    def again(self, values: Values) -> Tensor:
        return glu.forward(*self._operands(values), self.activation)

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        values[self.y] = self.again(values)
        return []

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        needs = [self.gate in p.tracked, self.up is not None and self.up in p.tracked, self.y in p.wanted]
        dgate, dup, y = glu.backward(*self._operands(values), grads.pop(self.y), self.activation, needs)
        _give(grads, self.gate, dgate, p)
        _give(grads, self.up, dup, p)
        if y is not None:
            values[self.y] = y
        return None


@dataclass(frozen=True)
class Project(Stage):
    """Projections of one input. A single one may add a `residual` inside its GEMM."""

    x: int
    ys: tuple[int, ...]
    projections: tuple[Projection, ...]
    tensors: tuple[int, ...]
    seed: int | None = None
    residual: int | None = None

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.x, *self.saves(), *(() if self.residual is None else (self.residual,)))

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.ys

    def saves(self) -> tuple[int, ...]:
        """Apart from `x`, which `reads_input` speaks of."""
        return self.tensors if self.seed is None else (*self.tensors, self.seed)

    @property
    def weights(self) -> tuple[int, ...]:
        return tuple(self.tensors[i] for i in projection.weight_positions(self.projections))

    def reads_input(self, p: Pass) -> bool:
        return projection.needs_input(Group(self.projections, p.autocast), self._needs(p))

    def _needs(self, p: Pass) -> tuple[bool, ...]:
        return tuple(slot in p.tracked for slot in self.tensors)

    def _operands(self, values: Values, p: Pass) -> tuple[Group, list[Tensor], Tensor | None]:
        seed = None if self.seed is None else values[self.seed]
        return Group(self.projections, p.autocast), [values[slot] for slot in self.tensors], seed

    # `fp8/stages.py` overrides these four. The first two give matrices of tokens, and their leading sizes.

    def _input(self, values: Values) -> tuple[Any, tuple[int, ...]]:
        return _rows(values[self.x]), tuple(values[self.x].shape[:-1])

    def _incoming(self, grads: Values) -> tuple[Any, tuple[int, ...]]:
        like = next(grads[y] for y in self.ys if y in grads)
        dys = [
            _rows(grads.pop(y) if y in grads else like.new_zeros((*like.shape[:-1], member.out_features)))
            for y, member in zip(self.ys, self.projections)
        ]
        return dys, tuple(like.shape[:-1])

    def _project(
        self, values: Values, x: Any, residual: Tensor | None, wanted: bool, p: Pass
    ) -> tuple[list[Tensor], list[Tensor]]:
        group, tensors, seed = self._operands(values, p)
        return projection.forward(group, tensors, x, seed, self.ys[0], residual, wanted)

    def _differentiate(
        self, values: Values, kept: Sequence[Tensor], dys: Any, p: Pass
    ) -> tuple[Tensor | None, Callable[[Any, Any], list[Tensor | None]]]:
        """dx, and the parameters' gradients as a function of x and of their `totals`."""
        (group, tensors, seed), needs, salt = self._operands(values, p), self._needs(p), self.ys[0]
        dx, carried = projection.input_gradient(
            group, tensors, kept, seed, salt, dys, needs, self.x in p.tracked
        )
        return dx, lambda x, totals: projection.parameter_gradients(
            group, tensors, kept, carried, x, seed, salt, dys, needs, totals
        )

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        x, leading = self._input(values)
        residual = None if self.residual is None else values[self.residual]
        shape = (*leading, self.projections[0].out_features)
        shapes = [] if residual is None else _shapes_if_broadcast(residual, tuple(residual.shape), shape)
        inside = None if residual is None or shapes else _rows(residual)
        ys, kept = self._project(values, x, inside, any(y in p.wanted for y in self.ys), p)
        for slot, y in zip(self.ys, ys):
            y = y.view(*leading, y.shape[1])
            values[slot] = y + residual if shapes and residual is not None else y
        return [*shapes, *kept]

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        if self.residual is not None:
            shapes = kept[:2] if kept and kept[0].dtype == torch.bool else []
            kept = kept[len(shapes) :]
            passing, grads[self.ys[0]] = _through_sum(grads[self.ys[0]], shapes)
            _give(grads, self.residual, passing, p)
        used = [
            y in grads for y, member in zip(self.ys, self.projections) for _ in range(member.tensor_count)
        ]
        dys, leading = self._incoming(grads)
        dx, parameter_gradients = self._differentiate(values, kept, dys, p)
        _give(grads, self.x, None if dx is None else dx.view(*leading, dx.shape[1]), p)

        def rest() -> None:
            x = self._input(values)[0] if self.reads_input(p) else None
            totals = [p.totals.get(slot) if is_used else None for slot, is_used in zip(self.tensors, used)]
            for slot, gradient, is_used in zip(self.tensors, parameter_gradients(x, totals), used):
                _give(grads, slot, gradient if is_used else None, p)

        return rest


@dataclass(frozen=True)
class Rotate(Stage):
    """Takes q and k as (batch, tokens, heads, head size), and gives them heads first.

    With `norms` it first norms each head, in the same kernel if that serves them.
    """

    q: int
    k: int
    cos: int
    sin: int
    ys: tuple[int, int]
    rotation: Rotation
    norms: tuple[Normalize, ...] = ()

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.saves() if self.norms else (self.q, self.k, self.cos, self.sin)

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.ys

    def saves(self) -> tuple[int, ...]:
        return (*(slot for n in self.norms for slot in n.inputs), self.cos, self.sin)

    def _fused(self, values: Values, cos: Tensor) -> list[Any] | None:
        """The operands of the kernel that norms and rotates, and its settings; if it serves."""
        if not self.norms:
            return None
        q, k = (values[n.x].transpose(1, 2) for n in self.norms)
        norms = [n.of(values, q.dtype) for n in self.norms]
        if (
            q.dtype != k.dtype
            or self.rotation.casts_back
            or not norm_rope.serves(norms, q, cos, self.rotation.pairing())
        ):
            return None
        settings = [n.settings(x, x.dtype) for n, x in zip(norms, (q, k))]
        return [q, k, norms[0].weight, norms[1].weight, settings[0]]

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        (cos, sin), pairing = (
            self.rotation.angles(values[self.cos], values[self.sin]),
            self.rotation.pairing(),
        )
        if fused := self._fused(values, cos):
            rope.check(fused[:2], cos, sin, 1, pairing.half_width)
            ys = norm_rope.forward(*fused[:4], cos, sin, pairing, fused[4])
        else:
            xs = [n.again(values) for n in self.norms] or [values[self.q], values[self.k]]
            dtype = torch.promote_types(xs[0].dtype, xs[1].dtype)
            q, k = (x.to(dtype).transpose(1, 2) for x in xs)
            rope.check((q, k), cos, sin, 1, pairing.half_width)
            ys = rope.turn(q, k, cos, sin, pairing, Turn(False, False, torch.promote_types(dtype, cos.dtype)))
            ys = [y.to(x.dtype) if self.rotation.casts_back else y for x, y in zip(xs, ys)]
        values[self.ys[0]], values[self.ys[1]] = ys
        return []

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        (cos, sin), pairing = (
            self.rotation.angles(values[self.cos], values[self.sin]),
            self.rotation.pairing(),
        )
        dq, dk = (grads.pop(y) if y in grads else None for y in self.ys)
        if dq is not None and dk is not None and (fused := self._fused(values, cos)):
            xs, weights = [n.x for n in self.norms], [n.weight for n in self.norms]
            needs = [any(slot in p.tracked for slot in slots) for slots in (xs, weights)]
            *dxs, dweights = norm_rope.backward(*fused[:4], cos, sin, dq, dk, pairing, fused[4], needs)
            for i in range(2):
                _give(grads, xs[i], None if dxs[i] is None else dxs[i].transpose(1, 2), p)
                _give(grads, weights[i], None if dweights is None else dweights[i], p)
            return None
        present = [(slot, dy) for slot, dy in ((self.q, dq), (self.k, dk)) if dy is not None]
        first, second = present[0][1], present[1][1].to(present[0][1].dtype) if len(present) == 2 else None
        for (slot, _), dx in zip(
            present, rope.turn(first, second, cos, sin, pairing, Turn(True, False, first.dtype))
        ):
            if self.norms:
                grads[slot] = dx.transpose(1, 2)
            else:
                _give(grads, slot, dx.transpose(1, 2), p)
        for n in self.norms:
            n.backward(values, grads, (), p)
        return None


@dataclass(frozen=True)
class Attend(Stage):
    """Causal attention over one row of packed sequences. It takes the heads first, and gives rows."""

    q: int
    k: int
    v: int
    bounds: int
    longest: int  # an empty tensor, whose last size is that length
    y: int
    scale: float | None
    window: int | None

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.q, self.k, self.v, self.bounds, self.longest)

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.y,)

    def saves(self) -> tuple[int, ...]:
        return (*self.inputs, self.y)

    def _operands(self, values: Values, p: Pass) -> tuple[list[Tensor], attention.Attention]:
        xs = [values[slot][0].transpose(0, 1) for slot in (self.q, self.k, self.v)]
        settings = attention.Attention(self.scale, self.window, values[self.longest].shape[1])
        return [x if p.autocast is None else x.to(p.autocast) for x in xs], settings

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        (q, k, v), settings = self._operands(values, p)
        y, *kept = attention.forward(q, k, v, values[self.bounds], settings)
        values[self.y] = y.reshape(1, len(y), -1)
        return kept

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        (q, k, v), settings = self._operands(values, p)
        dy, results = grads.pop(self.y).reshape(q.shape).to(q.dtype), [values[self.y].view(q.shape), *kept]
        for slot, dx in zip(
            self.inputs, attention.backward(dy, q, k, v, results, values[self.bounds], settings)
        ):
            _give(grads, slot, dx.transpose(0, 1)[None], p)
        return None
