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


def _run_while_tracing(tracer: Any) -> None:
    module = tracer.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value
    action, argument = (tracer.get_local(name).as_python_constant() for name in ("action", "argument"))
    action(module, argument)


def untraced(action: Callable[[nn.Module, Any], None], module: nn.Module, argument: Any) -> None:
    """`action(module, argument)`. If the compiler makes this call, it runs it instead of tracing it."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_run_while_tracing)
    else:
        action(module, argument)


def verdict(module: nn.Module, recognise: Callable[[Any], Any]) -> Any:
    """`recognise(module)`, found at the first call and then kept on the module."""
    untraced(_settle, module, recognise)
    return getattr(module, VERDICT)
