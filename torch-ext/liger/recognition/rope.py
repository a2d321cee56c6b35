"""Recognises a rotary function: what it takes, how it pairs features, reads its tables and casts."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.norm.op import Norm
from ..ops.norm_rope.op import norm_rope
from ..ops.rope import reference
from ..ops.rope.op import rotate
from . import probe

_FEATURES = 32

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
    tables: (
        str  # a value for each "feature" or each "pair"; or each feature, of which it reads the "first half"
    )
    pairs: str  # "halves", "neighbours", or "neighbours to halves" if the result is in that order
    backwards: bool
    widens: bool = False  # it computes in fp32, whatever comes in
    casts_back: bool = False  # the result has the dtype of the input, not the promoted one

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The recognised function, on our op."""
        return self._on(rotate, {**dict(zip(self.call.names, args)), **kwargs})

    def takes_norms(self) -> bool:
        return len(self.call.inputs) == 2 and self.pairs != "neighbours to halves" and not self.casts_back

    def run_after(self, norms: Sequence[Norm], *args: Any, **kwargs: Any) -> Any:
        """The function of the inputs' norms, and then the context that `norm_rope` returns."""
        return self._on(partial(norm_rope, norms), {**dict(zip(self.call.names, args)), **kwargs})

    def _on(self, op: Callable[..., Any], given: dict[str, Any]) -> Any:
        call = self.call
        if call.table is None:
            cos, sin = given["cos"], given["sin"]
        else:
            cos, sin = torch.view_as_real(given[call.table]).unbind(-1)
        if self.tables == "first half":
            cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
        if self.widens and cos.dtype != torch.float64:
            cos, sin = cos.float(), sin.float()

        inputs = xs = [given[name] for name in call.inputs]
        if self.pairs == "neighbours to halves":
            xs = [x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in xs]
        heads = given.get("unsqueeze_dim", call.heads)
        if heads is None:
            cos, sin, heads = cos.squeeze(-2), sin.squeeze(-2), -2
        ys = op(
            xs,
            cos,
            -sin if self.backwards else sin,
            heads,
            self.pairs == "neighbours",
            self.tables != "feature",
        )
        if self.casts_back:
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


def recognise(function: Callable[..., Any]) -> Recipe | str:
    """`function` may be the module into which `kernels` turns a tagged function."""
    if isinstance(function, nn.Module):
        function = probe.specimen(function).forward
    calls = _calls(function)
    if not calls:
        return "its arguments are not one or two tensors and their tables"
    return probe.isolated(lambda generator: _probe(function, calls, generator))


def _reference(
    xs: list[Tensor], cos: Tensor, sin: Tensor, heads: int, interleaved: bool, half_width: bool
) -> list[Tensor]:
    tables = (cos.unsqueeze(heads)[None], sin.unsqueeze(heads)[None])
    return [reference.rope(x[None, None], *tables, interleaved, half_width)[0, 0] for x in xs]


def _listed(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _trials(function: Callable[..., Any], call: Call, generator: torch.Generator) -> Iterator[Any]:
    """The arguments that the function takes, each with what it makes of them."""
    settable = "unsqueeze_dim" in call.names
    for heads in (1, -2) if settable else (call.heads,):
        for (leading, table), width in itertools.product(_LAYOUTS[heads], (_FEATURES, 16, 8)):
            xs = [probe.noise(generator, *leading, _FEATURES).requires_grad_() for _ in call.inputs]
            cos, sin = probe.noise(generator, 2, *table, width)
            tables = {"cos": cos, "sin": sin} if call.table is None else {call.table: torch.complex(cos, sin)}
            given = {**dict(zip(call.inputs, xs)), **tables, **({"unsqueeze_dim": heads} if settable else {})}
            try:
                ys = _listed(function(**given))
            except (RuntimeError, IndexError):  # most functions take one layout and one width only
                continue
            if [y.shape for y in ys] == [x.shape for x in xs]:
                yield given, xs, probe.behaviour(ys, xs)


def _matches(recipe: Recipe, given: dict[str, Any], xs: list[Tensor], expected: list[Tensor]) -> bool:
    table = given[recipe.call.table or "cos"]
    if table.shape[-1] * (2 if recipe.tables == "pair" else 1) > _FEATURES:
        return False
    return probe.agree(expected, probe.behaviour(_listed(recipe._on(_reference, given)), xs))


def _with_casts(function: Callable[..., Any], recipe: Recipe, given: dict[str, Any]) -> Recipe | str:
    """The casts under which it gives the same bits for bf16 inputs, with tables of either dtype."""
    narrowed = [
        {name: t.detach().bfloat16() if name in names else t for name, t in given.items()}
        for names in (recipe.call.inputs, (*recipe.call.inputs, "cos", "sin"))
    ]
    for widens, casts_back in itertools.product((False, True), repeat=2):
        recipe = recipe._replace(widens=widens, casts_back=casts_back)
        if all(
            probe.agree(_listed(function(**arguments)), _listed(recipe._on(_reference, arguments)), 0.02)
            for arguments in narrowed
        ):
            return recipe
    return "it rounds in an order that we do not have"


def _probe(function: Callable[..., Any], calls: list[Call], generator: torch.Generator) -> Recipe | str:
    for call in calls:
        trials = list(_trials(function, call, generator))
        if not trials:
            continue
        for backwards, pairs, tables in itertools.product(
            (False, True), ("halves", "neighbours", "neighbours to halves"), ("feature", "pair", "first half")
        ):
            recipe = Recipe(call, tables, pairs, backwards)
            if all(_matches(recipe, *trial) for trial in trials):
                return _with_casts(function, recipe, trials[0][0])
    return "it computes a rotation that we do not have"
