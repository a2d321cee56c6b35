"""Recognises a RoPE function, such as `apply_rotary_pos_emb`.

Model families differ in its arguments, in how it pairs features, in the layout of its cos and sin tables, and
in its casts. The probe tries each combination that our op supports.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..blocks.rotation import Rotation
from ..ops.rope import reference
from ..ops.rope.op import rotate
from . import probe
from .guards import Guard
from .op_monitor import VIEW_OPS
from .verdict import verdict

_FEATURES = 32
_OPERATIONS = (
    probe.ARITHMETIC
    | VIEW_OPS
    | {*"unsqueeze squeeze expand cat stack unbind repeat_interleave view_as_complex view_as_real".split()}
)

#: For each `unsqueeze_dim`, the leading shapes of an input and of a cos or sin table to probe with.
#: None stands for tables that have their dimension for the heads already.
_LAYOUTS: dict[int | None, list[tuple[tuple[int, ...], tuple[int, ...]]]] = {
    1: [((2, 4, 5), (2, 5))],
    -2: [((2, 5, 4), (2, 5)), ((5, 4), (5,))],
    None: [((2, 5, 4), (5, 1))],
}


class RopeSignature(NamedTuple):
    """The names of a RoPE function's parameters, by role."""

    names: tuple[str, ...]  # of all its parameters
    inputs: tuple[str, ...]  # of the one or two tensors to rotate
    table: str | None  # of its table of complex numbers; None if it takes `cos` and `sin`
    heads: int | None  # the default `unsqueeze_dim`


class RopeRecipe(NamedTuple):
    signature: RopeSignature
    rotation: Rotation

    def run(self, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        """Compute the recognised function with our op."""
        return self.run_with(rotate, {**dict(zip(self.signature.names, args)), **kwargs})

    def run_with(self, op: Callable[..., Any], arguments: dict[str, Any]) -> Tensor | tuple[Tensor, ...]:
        """Compute it with `op`, which is our op or its reference, on arguments given by name."""
        signature, rotation = self.signature, self.rotation
        if signature.table is None:
            cos, sin = rotation.angles(arguments["cos"], arguments["sin"])
        else:
            cos, sin = rotation.angles(*torch.view_as_real(arguments[signature.table]).unbind(-1))

        inputs = xs = [arguments[name] for name in signature.inputs]
        if rotation.pairs == "neighbours to halves":
            xs = [x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in xs]
        heads = arguments.get("unsqueeze_dim", signature.heads)
        if heads is None:
            cos, sin, heads = cos.squeeze(-2), sin.squeeze(-2), -2
        ys = op(xs, cos, sin, heads, *rotation.pairing())
        if rotation.casts_back:
            ys = [y.to(x.dtype) for x, y in zip(inputs, ys)]
        return ys[0] if len(ys) == 1 else tuple(ys)

    def serves(self, *args: Any, **kwargs: Any) -> bool:
        """Whether this call is of the kind that was probed. Some functions may be given no `k`."""
        arguments = {**dict(zip(self.signature.names, args)), **kwargs}
        table = arguments[self.signature.table or "cos"]
        if self.signature.heads is None and (table.dim() < 2 or table.shape[-2] != 1):
            return False
        return all(arguments.get(name) is not None for name in self.signature.inputs) and (
            arguments.get("position_ids") is None
            and table.device == arguments[self.signature.inputs[0]].device
        )


def _possible_signatures(function: Callable[..., Any]) -> list[RopeSignature]:
    """The ways to read the function's parameters: one for each place that the heads may have."""
    parameters = inspect.signature(function).parameters
    names = tuple(parameters)
    tensors = [name for name in names if name not in ("cos", "sin", "position_ids", "unsqueeze_dim")]
    table = None if "cos" in names or not tensors else tensors.pop()
    if len(tensors) not in (1, 2):
        return []
    unsqueeze_dims = [parameters["unsqueeze_dim"].default] if "unsqueeze_dim" in names else _LAYOUTS
    return [RopeSignature(names, tuple(tensors), table, heads) for heads in unsqueeze_dims]


def recognise(function: Callable[..., Any], _: Guard | None = None) -> RopeRecipe | str:
    """`function` may also be the module that `kernels` makes of a function with a layer name."""
    signatures = _possible_signatures(
        MethodType(type(function).forward, function) if isinstance(function, nn.Module) else function
    )
    if not signatures:
        return "its arguments are not one or two tensors and their tables"
    return probe.run_trials(lambda trial: _probe(function, signatures, trial), _OPERATIONS)


def recipe_of(module: nn.Module) -> RopeRecipe | str:
    return verdict(module, recognise)


def op_of(module: nn.Module, found: RopeRecipe | str) -> str:
    return "rope"


def _reference(
    xs: list[Tensor], cos: Tensor, sin: Tensor, heads: int, interleaved: bool, half_width: bool
) -> list[Tensor]:
    tables = (cos.unsqueeze(heads)[None], sin.unsqueeze(heads)[None])
    return [reference.rope(x[None, None], *tables, interleaved, half_width)[0, 0] for x in xs]


def _as_list(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


class _Sample(NamedTuple):
    arguments: dict[str, Any]  # the arguments, by name
    xs: list[Tensor]  # those of them that are rotated
    expected: list[Tensor]  # the model's outputs and gradients


def _samples(
    run: Callable[..., list[Tensor]], signature: RopeSignature, trial: probe.Trial
) -> Iterator[_Sample]:
    """Try each layout and table width, and yield those that the function accepts, with its results."""
    settable = "unsqueeze_dim" in signature.names
    for heads in (1, -2) if settable else (signature.heads,):
        for (leading, table), width in itertools.product(_LAYOUTS[heads], (_FEATURES, 16, 8)):
            xs = [trial.noise(*leading, _FEATURES).requires_grad_() for _ in signature.inputs]
            cos, sin = trial.noise(2, *table, width)
            tables = (
                {"cos": cos, "sin": sin}
                if signature.table is None
                else {signature.table: torch.complex(cos, sin)}
            )
            arguments = {
                **dict(zip(signature.inputs, xs)),
                **tables,
                **({"unsqueeze_dim": heads} if settable else {}),
            }
            try:
                ys = run(arguments)
            except (RuntimeError, IndexError):  # most functions take one layout and one width only
                continue
            if [y.shape for y in ys] == [x.shape for x in xs]:
                yield _Sample(arguments, xs, probe.outputs_and_grads(ys, xs))


def _matches(recipe: RopeRecipe, sample: _Sample) -> bool:
    table = sample.arguments[recipe.signature.table or "cos"]
    if table.shape[-1] * (2 if recipe.rotation.tables == "pair" else 1) > _FEATURES:
        return False
    return probe.agree(
        sample.expected,
        probe.outputs_and_grads(_as_list(recipe.run_with(_reference, sample.arguments)), sample.xs),
    )


def _with_casts(
    run: Callable[..., list[Tensor]], recipe: RopeRecipe, given: dict[str, Any], half: torch.dtype
) -> RopeRecipe | str:
    """Find the casts that reproduce its rounding of 16-bit inputs, with tables of either dtype."""
    narrowed = [
        {name: t.detach().to(half) if name in names else t for name, t in given.items()}
        for names in (recipe.signature.inputs, (*recipe.signature.inputs, "cos", "sin"))
    ]
    cases = [
        (arguments, run(arguments, use_autocast)) for arguments in narrowed for use_autocast in (False, True)
    ]
    for widens, casts_back in itertools.product((False, True), repeat=2):
        recipe = RopeRecipe(recipe.signature, recipe.rotation._replace(widens=widens, casts_back=casts_back))
        if all(
            probe.agree(ys, _as_list(recipe.run_with(_reference, arguments)), 0.02) for arguments, ys in cases
        ):
            return recipe
    return "it rounds in an order that we do not have"


def _probe(
    function: Callable[..., Any], signatures: list[RopeSignature], trial: probe.Trial
) -> RopeRecipe | str:
    sandboxed = trial.sandbox_copy(function) if isinstance(function, nn.Module) else None

    def run(arguments: dict[str, Any], use_autocast: bool = False) -> list[Tensor]:
        def by_name(*values: Any) -> Any:
            return (function if sandboxed is None else sandboxed)(**dict(zip(arguments, values)))

        return _as_list(trial.run(sandboxed, by_name, list(arguments.values()), use_autocast))

    for signature in signatures:
        samples = list(_samples(run, signature, trial))
        for backwards, pairs, tables in itertools.product(
            (False, True), ("halves", "neighbours", "neighbours to halves"), ("feature", "pair", "first half")
        ):
            recipe = RopeRecipe(signature, Rotation(tables, pairs, backwards))
            if samples and all(_matches(recipe, sample) for sample in samples):
                return _with_casts(run, recipe, samples[0].arguments, trial.half)
    return "it computes a rotation that we do not have"
