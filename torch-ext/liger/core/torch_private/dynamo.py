"""Dynamo: running code at compile time instead of tracing it, and the C++ checks that its guards use."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")

#: Returns a truthy value while Dynamo would compile any frame that is entered, as after a graph break.
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
#: Returns a number that changes with each write to a dictionary.
dictionary_version = torch._C._dynamo.guards.dict_version


def never_compiled(function: Callable[..., T]) -> Callable[..., T]:
    """Like `torch.compiler.disable`, but it imports Dynamo only when `function` is first called."""
    return torch._disable_dynamo(function)


def tensor_guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """A C++ function that checks that its arguments match these tensors. It keeps none of them alive.

    It compares types, dispatch keys, dtypes, devices, shapes, strides and `requires_grad`.
    """
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


#: The results of `untraced` at compile time. Traced code reads them from here as constants, by name.
_answers = SimpleNamespace()


def untraced(decide: Callable[..., T], module: nn.Module, *constants: Any) -> T:
    """Returns `decide(module, *constants)`. Dynamo runs that call at compile time instead of tracing it.

    The compiled code gets a guard that calls `decide` again before each run, on the module of that run, and
    fails unless the result is equal. So results must compare by value, and hold no module or tensor.
    """
    if not torch.compiler.is_dynamo_compiling():
        return decide(module, *constants)
    from torch._dynamo.comptime import comptime

    name = ""  # `_answer_while_tracing` overwrites this local
    comptime(_answer_while_tracing)
    return getattr(_answers, name)


def _answer_while_tracing(context: Any) -> None:
    """Runs inside Dynamo's tracer. It reads and writes the locals of `untraced` by their names."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.variables import ConstantVariable

    module = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    decide, constants = (context.get_local(name).as_python_constant() for name in ("decide", "constants"))
    answer = decide(module.value, *constants)
    known = vars(_answers)
    name = next((name for name, value in known.items() if value == answer), f"answer_{len(known)}")
    known.setdefault(name, answer)
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame.symbolic_locals["name"] = ConstantVariable.create(name)

    def same_answer(builder: Any, guard: Any) -> None:
        # A root guard, because Dynamo skips the guards on a module whose dictionaries have not changed.
        builder.add_python_lambda_leaf_guard_to_root(
            [f"___same_answer({guard.name})"],
            [f"liger runs {guard.name} as it did when this was compiled"],
            closure_vars={"___same_answer": lambda module: decide(module, *constants) == answer},
        )

    if module.source is not None:
        install_guard(module.source.make_guard(same_answer))
