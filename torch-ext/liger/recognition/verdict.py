"""Keeps what was recognised on the module itself, so that it is probed once."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

#: Where a module keeps its recipe, or the reason that it has none.
VERDICT = "_liger_verdict"


def _settle(module: nn.Module, recognise: Callable[[Any], Any]) -> None:
    if VERDICT not in vars(module):
        found = vars(module)[VERDICT] = recognise(module)
        if isinstance(found, str):
            warnings.warn(f"liger leaves {type(module).__name__} as it is: {found}", stacklevel=2)


def _settle_while_tracing(tracer: Any) -> None:
    module = tracer.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value
    recognise = tracer.get_local("recognise").as_python_constant()
    _settle(module, recognise)


def verdict(module: nn.Module, recognise: Callable[[Any], Any]) -> Any:
    """`recognise(module)`, found at the first call and then kept on the module."""
    if torch.compiler.is_dynamo_compiling():
        # The first call may be the compiler's. `comptime` runs the probe instead of tracing it.
        from torch._dynamo.comptime import comptime

        comptime(_settle_while_tracing)
    else:
        _settle(module, recognise)
    return getattr(module, VERDICT)
