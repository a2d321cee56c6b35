"""The autograd function and the argument checks of the ops that are a formula over rows.

Such an op's folder has a `forward` and a `backward` in both `kernel.py` and `reference.py`. Usually they are
those of `launch.py` and `reference.py` here, bound to the op's formula.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import autocast_dtype, dense_like, distinct, first_derivative_only, gradient_like
from ...core.dispatch import backend
from ...core.registry import op
from ...core.tensors import Maybe
from .reference import ParamLayout, RowSettings


def _output(x: Tensor, parameters: list[Maybe], s: RowSettings, layout: ParamLayout) -> Tensor:
    return dense_like(x, s.dtype)


@op("rows_forward", _output)
def _forward(x: Tensor, parameters: list[Maybe], s: RowSettings, layout: ParamLayout) -> Tensor:
    y = _output(x, parameters, s, layout)
    backend(s.folder, x).forward(x, parameters, s, layout, y)
    return y


def _gradients(
    saved: Tensor, dy: Tensor, parameters: list[Maybe], s: RowSettings, layout: ParamLayout,
    x_dtype: torch.dtype, needs: list[bool],
) -> tuple[Maybe, Maybe, Maybe, Maybe, Maybe]:  # fmt: skip
    d0, d1, d2, d3 = map(gradient_like, parameters, needs[1:])
    return dense_like(saved, x_dtype) if needs[0] else None, d0, d1, d2, d3


@op("rows_backward", _gradients)
def _backward(
    saved: Tensor, dy: Tensor, parameters: list[Maybe], s: RowSettings, layout: ParamLayout,
    x_dtype: torch.dtype, needs: list[bool],
) -> tuple[Maybe, Maybe, Maybe, Maybe, Maybe]:  # fmt: skip
    """dx and the parameters' gradients. `saved` is x, or y for an op that saves its output."""
    gradients = _gradients(saved, dy, parameters, s, layout, x_dtype, needs)
    backend(s.folder, saved).backward(saved, dy, parameters, s, layout, gradients[0], gradients[1:])
    return gradients


class _OverRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, p0: Maybe, p1: Maybe, p2: Maybe, p3: Maybe,
        s: RowSettings, layout: ParamLayout, saves_output: bool,
    ) -> Any:  # fmt: skip
        y = _forward(x, [p0, p1, p2, p3], s, layout)
        ctx.save_for_backward(y if saves_output else x, p0, p1, p2, p3)
        ctx.settings, ctx.layout, ctx.x_dtype = s, layout, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        s, needs = ctx.settings, list(ctx.needs_input_grad[:5])
        first_derivative_only(s.variant or s.folder)
        saved, *parameters = ctx.saved_tensors
        return *_backward(saved, dy, parameters, s, ctx.layout, ctx.x_dtype, needs), None, None, None


def run_on_rows(
    s: RowSettings, layout: ParamLayout, x: Tensor, *parameters: Maybe, saves_output: bool = False
) -> Tensor:
    """The op in `s.folder`, with up to four parameters. With `saves_output`, backward gets y instead of x."""
    four = (*parameters, None, None, None, None)[:4]
    return _OverRows.apply(*distinct(x, *four), s, layout, saves_output)


def check_parameter(x: Tensor, name: str, value: Maybe, shape: Sequence[int], because: str) -> None:
    if value is not None:
        checks.floating(name, value, ("x", x))
        checks.shape(name, value, shape, because)


def check_scalar(x: Tensor, name: str, value: Tensor) -> None:
    checks.floating(name, value, ("x", x))
    checks.shape(name, value, (1,) if value.dim() else (), "one number")


def promoted_dtype(*tensors: Tensor | None) -> torch.dtype:
    dtype = torch.bool
    for t in tensors:
        dtype = dtype if t is None else torch.promote_types(dtype, t.dtype)
    return dtype


def fp32_under_autocast(x: Tensor) -> torch.dtype:
    """The dtype of PyTorch's norms and softmax: fp32 under a GPU's autocast, otherwise that of `x`."""
    return torch.float32 if not x.is_cpu and autocast_dtype(x) is not None else x.dtype
