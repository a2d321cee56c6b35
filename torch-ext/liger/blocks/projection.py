"""A projection as a value: plain or in 4 bits, with or without a low-rank adapter.

A planned layer calls `forward`, and in backward `input_gradient` and then `parameter_gradients`, for a
`Group` of projections that share an input. Backward has two phases because x is seldom kept: another kernel
writes it again in between. In all three:

- `x` is (tokens, in_features), and each of `dys` (tokens, out_features), with any strides;
- `tensors` are the members' parameters, one member after another, and `needs` says which want a gradient;
- `seed` is from `new_seed`, or None if no member draws, and `salt` tells apart the groups that share a seed.

They run with grad mode off, heed only the group's autocast, and never synchronise. The only inputs that they
write to are `totals`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core import checks
from ..core.modules import has_hooks, is_defined_in, is_plain
from ..core.tensors import Maybe
from ..core.torch_private import parameters_of
from ..ops.dequantize.op import dequantize
from ..ops.dequantize.reference import Scales
from ..ops.low_rank import op as low_rank
from ..ops.low_rank.reference import LEVELS


class Quantization(NamedTuple):
    """NF4 or FP4, which differ only in a tensor. `double` says that the scales are quantised too."""

    block_size: int
    double: bool


class Adapter(NamedTuple):
    """Adds scale * (dropout(x) Aᵀ Bᵀ + its bias). `dropout` is 0 in evaluation."""

    rank: int
    scale: float
    dropout: float = 0.0
    bias: bool = False
    name: str = "default"


class Projection(NamedTuple):
    """Its tensors are the weight, a 4-bit weight's `Scales`, the bias, and the adapter's A, B and bias.

    `dtype` is the weight's. For a 4-bit weight it is the one to compute in, or None for the input's.
    """

    in_features: int
    out_features: int
    dtype: torch.dtype | None
    bias: bool = False
    quantization: Quantization | None = None
    adapter: Adapter | None = None

    @property
    def scale_count(self) -> int:
        return 0 if self.quantization is None else 5 if self.quantization.double else 2

    @property
    def tensor_count(self) -> int:
        adapter = 0 if self.adapter is None else 3 if self.adapter.bias else 2
        return (2 if self.bias else 1) + self.scale_count + adapter

    @property
    def draws(self) -> bool:
        """Whether it needs a seed."""
        return self.adapter is not None and self.adapter.dropout > 0


class Group(NamedTuple):
    projections: tuple[Projection, ...]
    autocast: torch.dtype | None


def why_called(module: nn.Module, python_module: str) -> str | None:
    """Why a call of the module may do more than the `forward` that a library defines in `python_module`."""
    kind = type(module)
    if has_hooks(module):
        return "has a hook"
    if "forward" in module.__dict__:
        return "has a forward of its own"
    if not is_defined_in(kind.forward, python_module, "forward") or kind.__call__ is not nn.Module.__call__:
        return f"is a {kind.__name__} with another forward than that of {python_module}"
    return None


def describe_linear(module: nn.Module) -> Projection | str:
    """The projection that a bare `nn.Linear` computes, or the reason why the module must be called."""
    kind = type(module)
    if kind.forward is not nn.Linear.forward:
        return f"is a {kind.__name__}, not a Linear"
    if reason := why_called(module, "torch.nn.modules.linear"):
        return reason
    if type(F.linear) is not BuiltinFunctionType:
        return "calls a patched F.linear"
    parameters = parameters_of(module)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    computed = kind is not nn.Linear and (hasattr(kind, "weight") or hasattr(kind, "bias"))
    if computed or weight is None or "bias" not in parameters:
        return "has a weight or a bias that is not a parameter"
    if not is_plain(weight) or not (bias is None or is_plain(bias)):
        return f"has a parameter that is a {type(bias if is_plain(weight) else weight).__name__}"
    shape, dtype = weight.shape, weight.dtype
    if len(shape) != 2 or not (bias is None or bias.shape == shape[:1]):
        return "has a weight that is not a matrix, or a bias of another width"
    if not dtype.is_floating_point or dtype.itemsize < 2:
        return f"has a weight in {dtype}"
    return Projection(shape[1], shape[0], dtype, bias is not None)


def linear_tensors(module: nn.Module) -> list[Tensor]:
    parameters = parameters_of(module)
    bias = parameters["bias"]
    return [parameters["weight"]] if bias is None else [parameters["weight"], bias]


def new_seed(device: torch.device) -> Tensor:
    """A draw from PyTorch's generator that stays on the device, so that a CUDA graph draws anew."""
    return torch.randint(1 << 62, (1,), device=device)


class _Member(NamedTuple):
    """A projection with its share of `tensors`, or of `needs`. What it lacks is None."""

    projection: Projection
    weight: Any
    scales: Any
    bias: Any
    a: Any
    b: Any
    adapter_bias: Any


def members_of(group: Group, values: Sequence[Any]) -> list[_Member]:
    members, start = [], 0
    for projection in group.projections:
        own = list(values[start : start + projection.tensor_count])
        start += projection.tensor_count
        rest = own[1 + projection.scale_count :]
        bias, a, b, adapter_bias = [*([] if projection.bias else [None]), *rest, None, None, None][:4]
        members.append(
            _Member(projection, own[0], own[1 : 1 + projection.scale_count], bias, a, b, adapter_bias)
        )
    return members


def weight_positions(projections: Sequence[Projection]) -> list[int]:
    """Among a group's `tensors`. Each member's weight comes first among its own."""
    return [0, *itertools.accumulate([projection.tensor_count for projection in projections])][:-1]


def has_adapter(projections: Sequence[Projection]) -> bool:
    return any(projection.adapter is not None for projection in projections)


def adapters_of(group: Group, seed: Maybe, salt: int) -> low_rank.Adapters:
    """The constants of the group's adapters, as the ops take them."""
    factors, thresholds = [], []
    for projection in group.projections:
        adapter = projection.adapter or Adapter(0, 0.0)
        if projection.draws and seed is None:
            raise ValueError("seed is None, expected one from new_seed: an adapter has dropout")
        factors.append(adapter.scale / (1 - adapter.dropout) if adapter.dropout < 1 else 0.0)
        thresholds.append(int(adapter.dropout * LEVELS + 0.5))
    # Multiples of 16, which Triton specialises alike.
    streams = [16 * (salt % 65536 * 1024 + member) for member in range(len(factors))]
    return low_rank.Adapters(group.autocast, factors, seed, streams, thresholds)


def in_dtype(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Compiled by torch 2.11, a `Function` loses the gradient of an output of a `to` that did nothing."""
    return tensor if dtype is None or tensor.dtype == dtype else tensor.to(dtype)


def _gemm_dtype(group: Group, projection: Projection, operand: Tensor) -> torch.dtype:
    return group.autocast or projection.dtype or operand.dtype


def output_dtype(group: Group, projection: Projection, x: Tensor) -> torch.dtype:
    if projection.quantization is None:
        return group.autocast or x.dtype
    # bitsandbytes answers in the input's dtype. PEFT adds to that uncast, but notices only CUDA's autocast.
    if group.autocast is not None and projection.adapter is not None and x.is_cuda:
        return torch.promote_types(x.dtype, group.autocast)
    return x.dtype


def _is_cast(group: Group, projection: Projection) -> bool:
    """Whether autocast copies the weight. The copy is kept for backward, as it is by the stock module."""
    return (
        projection.quantization is None and group.autocast is not None and projection.dtype != group.autocast
    )


def weight_of(member: _Member, cast: Maybe, dtype: torch.dtype) -> Tensor:
    projection = member.projection
    if projection.quantization is None:
        return member.weight if cast is None else cast
    shape = [projection.out_features, projection.in_features]
    return dequantize(member.weight, Scales(*member.scales), projection.quantization.block_size, shape, dtype)


def bias_of(member: _Member, dtype: torch.dtype) -> Maybe:
    bias, adapter = member.bias, member.projection.adapter
    if adapter is not None and adapter.bias:
        scaled = member.adapter_bias * adapter.scale
        bias = scaled if bias is None else bias + scaled
    return None if bias is None else in_dtype(bias, dtype)


def spread(values: Sequence[Tensor], *present: Sequence[bool]) -> list[list[Maybe]]:
    """Undoes the joining of lists from which the Nones were dropped."""
    lists, taken = [], 0
    for flags in present:
        entries: list[Maybe] = []
        for flag in flags:
            entries.append(values[taken] if flag else None)
            taken += 1 if flag else 0
        lists.append(entries)
    return lists


def _check(group: Group, members: Sequence[_Member], x: Tensor, residual: Maybe) -> None:
    checks.floating("x", x)
    for projection, weight, _, bias, *_ in members:
        if x.dim() != 2 or x.shape[1] != projection.in_features:
            raise ValueError(f"x has shape {tuple(x.shape)}, expected (tokens, {projection.in_features})")
        for name, parameter in (("weight", weight), ("bias", bias)):
            if projection.quantization is None and parameter is not None:
                if group.autocast is None or parameter.dtype == torch.float64:  # which autocast leaves alone
                    checks.same_dtype("x", x, name, parameter)
    if residual is not None:
        if len(members) != 1:
            raise ValueError(f"got a residual for {len(members)} projections, expected it for one")
        checks.floating("residual", residual, ("x", x))
        checks.shape("residual", residual, (x.shape[0], members[0].projection.out_features), "that of y")


def thin_products(
    group: Group, members: Sequence[_Member], x: Tensor, adapters: low_rank.Adapters
) -> list[Tensor]:
    """The S of each member with an adapter, without the big GEMMs. x is read only if there is one."""
    if not has_adapter(group.projections):
        return []
    x, a, count = in_dtype(x, group.autocast), [m.a for m in members], len(members)
    return low_rank.contract(x, [x] * count, a, [None] * count, [True] * count, adapters, False)[0]


def forward(
    group: Group,
    tensors: Sequence[Tensor],
    x: Tensor,
    seed: Maybe,
    salt: int,
    residual: Maybe = None,
    outputs: bool = True,
) -> tuple[list[Tensor], list[Tensor]]:
    """Each member's dense output, in the stock module's dtype, and what backward needs besides x.

    A group of one may add a `residual`, which promotes the dtype. `outputs=False` skips the big GEMMs.
    """
    members, adapters = members_of(group, tensors), adapters_of(group, seed, salt)
    _check(group, members, x, residual)
    gemm_dtypes = [_gemm_dtype(group, projection, x) for projection in group.projections]
    dtypes = [output_dtype(group, projection, x) for projection in group.projections]
    casts = [m.weight.to(group.autocast) if _is_cast(group, m.projection) else None for m in members]
    kept = [cast for cast in casts if cast is not None]
    if not outputs:
        return [], [*kept, *thin_products(group, members, x, adapters)]
    if residual is not None:
        dtypes = [torch.promote_types(dtypes[0], residual.dtype)]
    widest = dtypes[0]
    for dtype in dtypes[1:]:
        widest = torch.promote_types(widest, dtype)
    weights = [weight_of(*arguments) for arguments in zip(members, casts, gemm_dtypes)]
    biases = [bias_of(*arguments) for arguments in zip(members, gemm_dtypes)]
    x, a, b = in_dtype(x, group.autocast), [m.a for m in members], [m.b for m in members]
    ys, thins = low_rank.project(x, weights, widest, a, adapters, b, biases, residual)
    return [in_dtype(y, dtype) for y, dtype in zip(ys, dtypes)], [*kept, *thins]


def _carries(group: Group, needs: Sequence[bool], dys: Sequence[Tensor]) -> list[list[bool]]:
    """For which members the second phase gets each of these from the first: dS, dB, and a cast of dy."""
    wanted = members_of(group, needs)
    cast = [
        trains_weight(w) and dy.dtype != _gemm_dtype(group, w.projection, dy) for w, dy in zip(wanted, dys)
    ]
    return [[bool(w.a) for w in wanted], [bool(w.b) for w in wanted], cast]


def trains_weight(wanted: _Member) -> bool:
    return bool(wanted.weight) and wanted.projection.quantization is None


def needs_input(group: Group, needs: Sequence[bool]) -> bool:
    """Whether `parameter_gradients` reads x."""
    return any(trains_weight(wanted) or bool(wanted.a) for wanted in members_of(group, needs))


def input_gradient(
    group: Group,
    tensors: Sequence[Tensor],
    kept: Sequence[Tensor],
    seed: Maybe,
    salt: int,
    dys: Sequence[Tensor],
    needs: Sequence[bool],
    needs_dx: bool,
) -> tuple[Maybe, list[Tensor]]:
    """dx, and what `parameter_gradients` takes over. dx has the GEMMs' dtype, which x may not have."""
    members, adapters = members_of(group, tensors), adapters_of(group, seed, salt)
    adapted = [projection.adapter is not None for projection in group.projections]
    casts, s = spread(kept, [_is_cast(group, projection) for projection in group.projections], adapted)
    needs_da, needs_db, carries_dy = _carries(group, needs, dys)
    needs_ds = [has and (needs_dx or needs) for has, needs in zip(adapted, needs_da)]
    dtypes = [_gemm_dtype(group, m.projection, dy) for m, dy in zip(members, dys)]
    # Without autocast, the adapter of a 4-bit weight does not go through the dtype of the weight's GEMM.
    dys = [
        dy if m.projection.quantization is not None and group.autocast is None else in_dtype(dy, dtype)
        for m, dy, dtype in zip(members, dys, dtypes)
    ]
    products: list[Tensor] = []
    db: list[Tensor] = []
    if any(needs_ds) or any(needs_db):  # dB shares the pass over dy with dS
        s = [thin if needed else None for thin, needed in zip(s, needs_db)]
        products, db = low_rank.contract(dys[0], dys, [m.b for m in members], s, needs_ds, adapters, True)
    (ds,), dx = spread(products, needs_ds), None
    if needs_dx:
        weights = [weight_of(*arguments) for arguments in zip(members, casts, dtypes)]
        dys = [in_dtype(dy, dtype) for dy, dtype in zip(dys, dtypes)]
        dx = low_rank.input_gradient(dys[0], dys, weights, ds, [m.a for m in members], adapters)
    carried = [thin for thin, needed in zip(ds, needs_da) if needed and thin is not None]
    return dx, [*carried, *db, *(dy for dy, carries in zip(dys, carries_dy) if carries)]


def parameter_gradients(
    group: Group,
    tensors: Sequence[Tensor],
    kept: Sequence[Tensor],
    carried: Sequence[Tensor],
    x: Any,
    seed: Maybe,
    salt: int,
    dys: Sequence[Tensor],
    needs: Sequence[bool],
    totals: Sequence[Maybe] | None = None,
) -> list[Maybe]:
    """A dense gradient, or None, for each of `tensors`. x may be None unless `needs_input`.

    The gradient of a weight that has an entry in `totals` is added to that instead.
    """
    members, (needs_da, *others) = members_of(group, tensors), _carries(group, needs, dys)
    ds, db, cast_dys = spread(carried, needs_da, *others)
    if needs_input(group, needs):
        x = in_dtype(x, group.autocast)
    found: list[Tensor] = []
    if any(needs_da):
        a, count, adapters = [m.a for m in members], len(members), adapters_of(group, seed, salt)
        found = low_rank.contract(x, [x] * count, a, ds, [False] * count, adapters, False)[1]
    (da,) = spread(found, needs_da)
    gradients: list[Maybe] = []
    sums = members_of(group, totals or [None] * len(tensors))
    for i, (member, wanted) in enumerate(zip(members, members_of(group, needs))):
        projection, cast = member.projection, cast_dys[i]
        dy = dys[i] if cast is None else cast
        trains, total = trains_weight(wanted), sums[i].weight
        if trains and total is not None:
            low_rank.add_weight_gradient(total, dy, x)
        gives = trains and total is None
        gradients.append(low_rank.weight_gradient(dy, x, member.weight.dtype) if gives else None)
        gradients += [None] * projection.scale_count
        if projection.bias:
            gradients.append(_column_sums(dys[i], member.bias, 1.0) if wanted.bias else None)
        if (adapter := projection.adapter) is not None:
            gradients += [da[i], db[i]]
            if adapter.bias:
                needed = wanted.adapter_bias
                gradients.append(_column_sums(dys[i], member.adapter_bias, adapter.scale) if needed else None)
    return gradients


def _column_sums(dy: Tensor, bias: Tensor, factor: float) -> Tensor:
    sums = dy.sum(0, dtype=torch.promote_types(dy.dtype, bias.dtype))
    return in_dtype(sums if factor == 1 else sums * factor, bias.dtype)
