"""Recognises a rotary function: what it takes, how it pairs features, reads its tables and casts."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..blocks.rotation import Rotation
from ..ops.rope import reference
from ..ops.rope.op import rotate
from . import probe
from .guards import Guard
from .recorder import MOVES
from .verdict import verdict

_FEATURES = 32
_OPERATIONS = (
    probe.ARITHMETIC
    | MOVES
    | {*"unsqueeze squeeze expand cat stack unbind repeat_interleave view_as_complex view_as_real".split()}
)

#: Where the tables get their dimension for the heads -> the leading shapes of an input and of a
#: table with which to try that. With None, they have it already.
_LAYOUTS: dict[int | None, list[tuple[tuple[int, ...], tuple[int, ...]]]] = {
    1: [((2, 4, 5), (2, 5))],
    -2: [((2, 5, 4), (2, 5)), ((5, 4), (5,))],
    None: [((2, 5, 4), (5, 1))],
}


class Call(NamedTuple):
    """The function's parameters, by what they are for."""

    names: tuple[str, ...]
    inputs: tuple[str, ...]
    table: str | None  # one table of complex numbers; otherwise there are `cos` and `sin`
    heads: int | None  # the default `unsqueeze_dim`


class Recipe(NamedTuple):
    call: Call
    rotation: Rotation

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The recognised function, on our op."""
        return self.on(rotate, {**dict(zip(self.call.names, args)), **kwargs})

    def on(self, op: Callable[..., Any], given: dict[str, Any]) -> Any:
        call, rotation = self.call, self.rotation
        if call.table is None:
            cos, sin = rotation.angles(given["cos"], given["sin"])
        else:
            cos, sin = rotation.angles(*torch.view_as_real(given[call.table]).unbind(-1))

        inputs = xs = [given[name] for name in call.inputs]
        if rotation.pairs == "neighbours to halves":
            xs = [x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in xs]
        heads = given.get("unsqueeze_dim", call.heads)
        if heads is None:
            cos, sin, heads = cos.squeeze(-2), sin.squeeze(-2), -2
        ys = op(xs, cos, sin, heads, *rotation.pairing())
        if rotation.casts_back:
            ys = [y.to(x.dtype) for x, y in zip(inputs, ys)]
        return ys[0] if len(ys) == 1 else tuple(ys)

    def serves(self, *args: Any, **kwargs: Any) -> bool:
        """Whether this call is of the kind that was probed. Some functions may be given no `k`."""
        given = {**dict(zip(self.call.names, args)), **kwargs}
        table = given[self.call.table or "cos"]
        if self.call.heads is None and (table.dim() < 2 or table.shape[-2] != 1):
            return False
        return all(given.get(name) is not None for name in self.call.inputs) and (
            given.get("position_ids") is None and table.device == given[self.call.inputs[0]].device
        )


def _calls(function: Callable[..., Any]) -> list[Call]:
    parameters = inspect.signature(function).parameters
    names = tuple(parameters)
    tensors = [name for name in names if name not in ("cos", "sin", "position_ids", "unsqueeze_dim")]
    table = None if "cos" in names or not tensors else tensors.pop()
    if len(tensors) not in (1, 2):
        return []
    places = [parameters["unsqueeze_dim"].default] if "unsqueeze_dim" in names else _LAYOUTS
    return [Call(names, tuple(tensors), table, heads) for heads in places]


def recognise(function: Any, _: Guard | None = None) -> Recipe | str:
    """`function` may be the module into which `kernels` turns a tagged function."""
    calls = _calls(
        MethodType(type(function).forward, function) if isinstance(function, nn.Module) else function
    )
    if not calls:
        return "its arguments are not one or two tensors and their tables"
    return probe.confirmed(lambda trial: _probe(function, calls, trial), _OPERATIONS)


def recipe_of(module: nn.Module) -> Recipe | str:
    return verdict(module, recognise)


def op_of(module: nn.Module, found: Recipe | str) -> str:
    return "rope"


def _reference(
    xs: list[Tensor], cos: Tensor, sin: Tensor, heads: int, interleaved: bool, half_width: bool
) -> list[Tensor]:
    tables = (cos.unsqueeze(heads)[None], sin.unsqueeze(heads)[None])
    return [reference.rope(x[None, None], *tables, interleaved, half_width)[0, 0] for x in xs]


def _listed(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


class _Sample(NamedTuple):
    given: dict[str, Any]
    xs: list[Tensor]
    expected: list[Tensor]


def _samples(run: Callable[..., list[Tensor]], call: Call, trial: probe.Trial) -> Iterator[_Sample]:
    """The arguments that the function takes, each with what it makes of them."""
    settable = "unsqueeze_dim" in call.names
    for heads in (1, -2) if settable else (call.heads,):
        for (leading, table), width in itertools.product(_LAYOUTS[heads], (_FEATURES, 16, 8)):
            xs = [trial.noise(*leading, _FEATURES).requires_grad_() for _ in call.inputs]
            cos, sin = trial.noise(2, *table, width)
            tables = {"cos": cos, "sin": sin} if call.table is None else {call.table: torch.complex(cos, sin)}
            given = {**dict(zip(call.inputs, xs)), **tables, **({"unsqueeze_dim": heads} if settable else {})}
            try:
                ys = run(given)
            except (RuntimeError, IndexError):  # most functions take one layout and one width only
                continue
            if [y.shape for y in ys] == [x.shape for x in xs]:
                yield _Sample(given, xs, probe.behaviour(ys, xs))


def _matches(recipe: Recipe, sample: _Sample) -> bool:
    table = sample.given[recipe.call.table or "cos"]
    if table.shape[-1] * (2 if recipe.rotation.tables == "pair" else 1) > _FEATURES:
        return False
    return probe.agree(
        sample.expected, probe.behaviour(_listed(recipe.on(_reference, sample.given)), sample.xs)
    )


def _with_casts(
    run: Callable[..., list[Tensor]], recipe: Recipe, given: dict[str, Any], half: torch.dtype
) -> Recipe | str:
    """The casts under which it gives the same bits for 16-bit inputs, with tables of either dtype."""
    narrowed = [
        {name: t.detach().to(half) if name in names else t for name, t in given.items()}
        for names in (recipe.call.inputs, (*recipe.call.inputs, "cos", "sin"))
    ]
    cases = [(arguments, run(arguments, cast)) for arguments in narrowed for cast in (False, True)]
    for widens, casts_back in itertools.product((False, True), repeat=2):
        recipe = Recipe(recipe.call, recipe.rotation._replace(widens=widens, casts_back=casts_back))
        if all(probe.agree(ys, _listed(recipe.on(_reference, arguments)), 0.02) for arguments, ys in cases):
            return recipe
    return "it rounds in an order that we do not have"


def _probe(function: Any, calls: list[Call], trial: probe.Trial) -> Recipe | str:
    twin = trial.specimen(function) if isinstance(function, nn.Module) else None

    def run(given: dict[str, Any], cast: bool = False) -> list[Tensor]:
        def by_name(*values: Any) -> Any:
            return (function if twin is None else twin)(**dict(zip(given, values)))

        return _listed(trial.run(twin, by_name, list(given.values()), cast))

    for call in calls:
        samples = list(_samples(run, call, trial))
        for backwards, pairs, tables in itertools.product(
            (False, True), ("halves", "neighbours", "neighbours to halves"), ("feature", "pair", "first half")
        ):
            recipe = Recipe(call, Rotation(tables, pairs, backwards))
            if samples and all(_matches(recipe, sample) for sample in samples):
                return _with_casts(run, recipe, samples[0].given, trial.half)
    return "it computes a rotation that we do not have"
