"""The registered ops and the `autograd.Function` that all ops over rows share, and their argument checks.

An op calls `run_on_rows`, and `RowSettings.folder` names its folder. Both `kernel.py` and `reference.py` in
that folder have these two functions, which fill the outputs that they are given:

    forward(x, parameters, settings, layout, y)
    backward(x, dy, parameters, settings, layout, dx, gradients)

`parameters` and `gradients` have four entries, and None for what is absent or not needed. Usually the two
functions are those of `launch.py` and of `reference.py` here, bound to the op's formula.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import autocast_dtype, dense_like, first_derivative_only, function_inputs, gradient_like
from ...core.dispatch import backend
from ...core.registry import op
from .reference import ParamLayout, RowSettings

# These two are not `kernel_op`s, because their folder is known only from `settings`.


def _new_output(
    x: Tensor, parameters: list[Tensor | None], settings: RowSettings, layout: ParamLayout
) -> Tensor:
    return dense_like(x, settings.dtype)


@op("rows_forward", _new_output)
def _forward(
    x: Tensor, parameters: list[Tensor | None], settings: RowSettings, layout: ParamLayout
) -> Tensor:
    y = _new_output(x, parameters, settings, layout)
    backend(settings.folder, x).forward(x, parameters, settings, layout, y)
    return y


def _new_gradients(
    saved: Tensor, dy: Tensor, parameters: list[Tensor | None], settings: RowSettings, layout: ParamLayout,
    x_dtype: torch.dtype, needs_grad: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    dp0, dp1, dp2, dp3 = map(gradient_like, parameters, needs_grad[1:])
    return dense_like(saved, x_dtype) if needs_grad[0] else None, dp0, dp1, dp2, dp3


@op("rows_backward", _new_gradients)
def _backward(
    saved: Tensor, dy: Tensor, parameters: list[Tensor | None], settings: RowSettings, layout: ParamLayout,
    x_dtype: torch.dtype, needs_grad: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """dx and the four parameters' gradients. `saved` is x, or y for an op that saves its output."""
    outputs = _new_gradients(saved, dy, parameters, settings, layout, x_dtype, needs_grad)
    dx, gradients = outputs[0], outputs[1:]
    backend(settings.folder, saved).backward(saved, dy, parameters, settings, layout, dx, gradients)
    return outputs


class _OverRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, p0: Tensor | None, p1: Tensor | None, p2: Tensor | None, p3: Tensor | None,
        settings: RowSettings, layout: ParamLayout, saves_output: bool,
    ) -> Tensor:  # fmt: skip
        y = _forward(x, [p0, p1, p2, p3], settings, layout)
        ctx.save_for_backward(y if saves_output else x, p0, p1, p2, p3)
        ctx.settings, ctx.layout, ctx.x_dtype = settings, layout, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        settings, needs_grad = ctx.settings, list(ctx.needs_input_grad[:5])
        first_derivative_only(settings.variant or settings.folder)
        saved, *parameters = ctx.saved_tensors
        gradients = _backward(saved, dy, parameters, settings, ctx.layout, ctx.x_dtype, needs_grad)
        return *gradients, None, None, None


def run_on_rows(
    settings: RowSettings,
    layout: ParamLayout,
    x: Tensor,
    *parameters: Tensor | None,
    saves_output: bool = False,
) -> Tensor:
    """Applies the op in `settings.folder` to each row of `x`, with autograd and under `torch.compile`.

    `x` has at least one dimension and any strides, and the result is contiguous. There are up to four
    `parameters`, in the order of the op's `KINDS`, and None for one that is absent. Nothing is checked here.
    `layout` is `ParamLayout()` unless a parameter is "per_group".

    Backward gets x and recomputes the rest. With `saves_output` it gets y instead, as a softmax needs.
    """
    padded = (*parameters, None, None, None, None)[:4]
    return _OverRows.apply(*function_inputs(x, *padded), settings, layout, saves_output)


def check_parameter(x: Tensor, name: str, value: Tensor | None, shape: Sequence[int], because: str) -> None:
    """Unless it is None, `value` is floating-point, on the device of `x`, and has `shape`.

    `because` ends the error message, and says where that shape comes from.
    """
    if value is not None:
        checks.floating(name, value, ("x", x))
        checks.shape(name, value, shape, because)


def check_scalar(x: Tensor, name: str, value: Tensor) -> None:
    """`value` is a floating-point tensor on the device of `x`, of shape () or (1,)."""
    checks.floating(name, value, ("x", x))
    checks.shape(name, value, (1,) if value.dim() else (), "one number")


def promoted_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The dtype that type promotion gives the tensors. A None is skipped."""
    dtype = torch.bool
    for t in tensors:
        dtype = dtype if t is None else torch.promote_types(dtype, t.dtype)
    return dtype


def fp32_under_autocast(x: Tensor) -> torch.dtype:
    """The output dtype of PyTorch's norms and softmax: fp32 under a GPU's autocast, otherwise that of `x`."""
    return torch.float32 if not x.is_cpu and autocast_dtype(x) is not None else x.dtype
