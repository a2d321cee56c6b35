"""Fuses a layer's norms with its residual stream, in a copy of its class's `forward`.

    hidden = residual + hidden          # need not be there
    residual = hidden
    hidden = self.norm(hidden)

These statements become one call of `branch`, which computes the same whatever the child is. The rest of
the `forward` stays, so it can be any family's. The layer's last add stays too: its result is what
hooks, checkpoints and FSDP see, and the next layer's weights may not be there yet.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import re
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._ops import add_op_namespace_prefix
from ..core.modules import is_plain
from ..ops import linear
from ..ops.norm.add_norm import add_norm
from ..recognition.verdict import untraced
from . import swaps
from .rewriting import as_global, code_of, definition, mentions, parsed, rewrapped

_TAKES, _COPY = "_liger_takes", add_op_namespace_prefix("copy")


def _passes_input_on(function: Any) -> bool:
    """Whether each of its decorators is known to hand the input over untouched."""
    if not hasattr(function, "__wrapped__"):
        return True
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("transformers.utils.deprecation", "kernels.")) and _passes_input_on(
        function.__wrapped__
    )


def offer(module: nn.Module, names: tuple[str, ...]) -> None:
    """The module's present `forward` takes these projections of its input from the norm before it."""
    forward = swaps.own_forward(module)
    if _passes_input_on(forward):
        vars(module)[_TAKES] = swaps.Note(forward=forward, names=names)


def _projections(module: Any) -> tuple[str, ...]:
    """A hook could change the input, or watch its gradient. transformers' own only records the output."""
    takes = getattr(module, _TAKES, None)
    if takes is None or not torch.is_grad_enabled() or swaps.own_forward(module) is not takes.forward:
        return ()
    if "_old_forward" in vars(module) or type(module).__call__ is not nn.Module.__call__:
        return ()
    watchers = [*module._forward_hooks.values()]
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return ()
    return takes.names if all(getattr(h, "__name__", "") == "output_capturing_hook" for h in watchers) else ()


def branch(norm: Any, x: Any, residual: Any, consumer: Any) -> tuple[Any, Any, Any]:
    """`norm(residual + x)`, that sum, and what to pass for the former to the child `consumer`."""
    n = swaps.fusable_norm(norm) if is_plain(x) else None
    if residual is None:
        fits = torch.is_grad_enabled()
    else:
        fits = (
            n is not None and is_plain(residual) and (residual.shape, residual.device) == (x.shape, x.device)
        )
    if n is None or not fits:
        summed = x if residual is None else residual + x
        y = norm(summed)
        return y, summed, y
    names = _projections(consumer)
    y, summed, *projected = add_norm(x, residual, n, [getattr(consumer, name) for name in names])
    return y, summed, linear.Ahead(y, dict(zip(names, projected))) if projected else y


class Fused(NamedTuple):
    code: CodeType
    norms: tuple[str, ...]


def _reads(name: str, statements: list[Any]) -> list[ast.AST]:
    """The nodes that read `name` directly, until a plain assignment gives it another value."""
    found: list[ast.AST] = []
    for statement in statements:
        for node in ast.walk(statement):
            children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.Name))
            found += [
                node
                for child in children
                if child.id == name and (isinstance(child.ctx, ast.Load) or isinstance(node, ast.AugAssign))
            ]
        if isinstance(statement, ast.Assign) and mentions(statement.targets[0], name):
            break
    return found


def _is_only_an_operand(name: str, statements: list[Any]) -> bool:
    stream = re.compile(r".*, _liger_input = .*")  # a later `branch`, which adds it
    rest = list(itertools.takewhile(lambda statement: not stream.match(ast.unparse(statement)), statements))
    return all(isinstance(node, ast.BinOp) for node in _reads(name, rest))


def _sole_reader(name: str, statements: list[Any]) -> Any:
    """The call `self.child(name, ...)` that the first statement assigns, if nothing else reads `name`."""
    call = statements[0].value if isinstance(statements[0], ast.Assign) else None
    call = call.value if isinstance(call, ast.Subscript) else call
    if not isinstance(call, ast.Call) or not re.fullmatch(r"self\.\w+", ast.unparse(call.func)):
        return None
    first = call.args[:1] or [keyword.value for keyword in call.keywords if keyword.arg == "hidden_states"]
    return call if list(map(ast.unparse, first)) == [name] and len(_reads(name, statements)) == 1 else None


@functools.cache
def _fused(inner: Any) -> Fused | str:
    method = definition(inner)
    if isinstance(method, str):
        return method
    body, lines, norms = method.body, ["", *map(ast.unparse, method.body), ""], []
    for i in reversed(range(len(body) - 1)):
        before, first, second, after = lines[i : i + 4]
        found = re.fullmatch(r"(\w+) = (\w+)\n\2 = self\.(\w*norm\w*|ln\w*)\(\2\)", f"{first}\n{second}")
        if found:
            r, h, norm = found.groups()
            adds = before in (f"{h} = {r} + {h}", f"{h} = {h} + {r}")
            if not adds and not _is_only_an_operand(r, body[i + 2 :]):  # it would not be the very input
                continue
            call = _sole_reader(h, body[i + 2 :]) if after else None
            arguments = f"self.{norm}, {h}, {r if adds else None}, {call and ast.unparse(call.func)}"
            for node in ast.walk(call) if call else ():
                if isinstance(node, ast.Name) and node.id == h:
                    node.id = "_liger_input"
            body.insert(i + 2 + bool(call), parsed("del _liger_input", body[i + 1]))
            body[i - adds : i + 2] = [
                parsed(f"{h}, {r}, _liger_input = {as_global(inner, branch)}({arguments})", body[i + 1])
            ]
            norms.append(norm)
            lines[i + 1 - adds : i + 3] = [""] * (2 + adds)  # no statement is taken twice
    return Fused(code_of(method, inner), tuple(norms))


def fused(forward: Any) -> Fused | str | None:
    """None for a `forward` that has no residual stream."""
    inner = inspect.unwrap(forward)
    if not isinstance(inner, FunctionType) or not any(
        "residual" in name for name in inner.__code__.co_varnames
    ):
        return None
    return _fused(inner)


@functools.cache
def copy_of(forward: Any) -> Callable[..., Any] | str:
    found = fused(forward)
    return rewrapped(forward, found.code) if isinstance(found, Fused) else str(found)


def _refresh(layer: nn.Module, _: None) -> None:
    """The copy is noted on the class's function, so that layers compiled one by one share their graph."""
    stock = type(layer).forward
    if getattr(vars(stock).get(_COPY), "stock", None) is not stock:  # a decorator inherits the note
        copy = copy_of(stock)
        vars(stock)[_COPY] = swaps.Note(stock=stock, forward=stock if isinstance(copy, str) else copy)


@functools.cache
def layer_forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # FSDP changes a layer's class, and only the new class's decorator then checkpoints.
        untraced(_refresh, self, None)
        return getattr(type(self).forward, _COPY).forward(self, *args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(stock)
    return forward
