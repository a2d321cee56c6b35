"""Fusions inside an attention module, in a copy of its class's `forward`.

    q = self.q_norm(self.q_proj(x).view(shape)).transpose(1, 2)
    k = ...
    q, k = apply_rotary_pos_emb(q, k, cos, sin)

Here the projections of x may come from the layer's norm, and the two norms move into the rotation.
Only statements that always run are changed, and only if nothing else reads the norms' results.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import re
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..ops import linear
from ..ops.norm.op import Norm, norm
from . import rotary
from .rewriting import as_global, code_of, definition, mentions, parsed
from .swaps import fusable_norm

_NORMS = "_liger_norms"


class Fused(NamedTuple):
    code: CodeType
    projections: tuple[str, ...]  # the children that get the first input, and may have run ahead
    norms: tuple[str, ...]  # those that move into the rotation


def norms_to_fuse(q_norm: nn.Module, k_norm: nn.Module) -> tuple[Norm, Norm] | None:
    q, k = fusable_norm(q_norm), fusable_norm(k_norm)
    return None if q is None or k is None else (q, k)


def rotate(norms: Any, function: Any, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The rotary `function` after any `norms`, and a context for the rest of the attention."""
    if norms is not None:
        if function.recipe.takes_norms() and function.recipe.serves(q, k, *args, **kwargs):
            return function.recipe.run_after(norms, q, k, *args, **kwargs)
        q, k = norm(q, norms[0]), norm(k, norms[1])
    return *function(q, k, *args, **kwargs), contextlib.nullcontext()


def _child_called(node: Any) -> str | None:
    """`name`, for `self.name(one argument)`."""
    if isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords:
        found = re.fullmatch(r"self\.(\w+)", ast.unparse(node.func))
        return found[1] if found else None
    return None


def _norm_of(name: str, before: list[Any]) -> Any:
    """The call of a child whose result becomes `name`, with at most the tokens and the heads exchanged."""
    for statement in reversed([statement for statement in before if mentions(statement, name)]):
        if not isinstance(statement, ast.Assign) or list(map(ast.unparse, statement.targets)) != [name]:
            break
        value: Any = statement.value
        if isinstance(value, ast.Call) and ast.unparse(value).endswith(".transpose(1, 2)"):
            value = value.func.value  # type: ignore[attr-defined]
        if ast.unparse(value) != name:
            return value if "norm" in (_child_called(value) or "") else None
    return None


def _move_norms(method: Any, inner: Any, functions: list[str]) -> tuple[str, ...]:
    for i, statement in enumerate(method.body):
        found = re.fullmatch(r"\(?(\w+), (\w+)\)? = (\w+)\(\1, \2, (.*)\)", ast.unparse(statement))
        if not found or found[3] not in functions or len(statement.value.args) < 3:
            continue
        q, k, function, rest = found.groups()
        calls = [_norm_of(name, method.body[:i]) for name in (q, k)]
        if None in calls or re.search(rf"\b({q}|{k})\b", rest):
            continue
        names = tuple(call.func.attr for call in calls)
        for call in calls:
            call.func = parsed(
                f"{as_global(inner, _unchanged)} if {_NORMS} else {ast.unparse(call.func)}", call
            ).value
        asking = f"{_NORMS} = {as_global(inner, norms_to_fuse)}(self.{names[0]}, self.{names[1]})"
        rotating = (
            f"{q}, {k}, _liger_lean = {as_global(inner, rotate)}({_NORMS}, {function}, {q}, {k}, {rest})"
        )
        lean = parsed("with _liger_lean: pass", statement)
        lean.body += method.body[i + 1 :]
        method.body = [parsed(asking, method.body[0]), *method.body[:i], parsed(rotating, statement), lean]
        return names
    return ()


def _unchanged(x: Tensor) -> Tensor:
    return x


def _only_binds_names(statement: ast.stmt) -> bool:
    """Whether it cannot change a weight or end the call, so that a projection may run before it."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
            continue
        if isinstance(node, ast.stmt) and not isinstance(node, (ast.Assign, ast.If, ast.Raise, ast.Assert)):
            return False
        if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
            return False
        if (
            isinstance(node, ast.Call)
            and not _child_called(node)
            and re.fullmatch(r"self\.\w+|.*_", ast.unparse(node.func))
        ):
            return False
    return True


def _take_projections(method: Any, inner: Any) -> tuple[str, ...]:
    """Those in plain assignments, up to anything that could change them or the input."""
    x, names = method.args.args[1].arg, []
    for statement in method.body:
        calls = [n for n in ast.walk(statement) if _child_called(n) and ast.unparse(n.args[0]) == x]  # type: ignore[attr-defined]
        text = ast.unparse(statement)
        harmless = len(calls) + len(re.findall(rf"\b{x}\.(shape|size|dtype|device)\b", text))
        if len(re.findall(rf"\b{x}\b", text)) > harmless or not _only_binds_names(statement):
            break
        if isinstance(statement, ast.Assign) and not re.search(r"\b(if|for|and|or|lambda)\b", text):
            for call in calls:
                names.append(str(_child_called(call)))
                new = parsed(
                    f"{as_global(inner, linear.call)}(self, {names[-1]!r}, {x}, _liger_ahead)", call
                ).value
                call.func, call.args = new.func, new.args  # type: ignore[attr-defined]
    if names:
        method.body.insert(
            0, parsed(f"{x}, _liger_ahead = {as_global(inner, linear.opened)}({x})", method.body[0])
        )
    return tuple(dict.fromkeys(names))


@functools.cache
def _fused(inner: Any, functions: tuple[str, ...]) -> Fused | str:
    method = definition(inner)
    if isinstance(method, str):
        return method
    takes_hidden_states = [a.arg for a in method.args.args[1:2]] == ["hidden_states"]
    projections = _take_projections(method, inner) if takes_hidden_states else ()
    norms = _move_norms(method, inner, list(functions))
    return Fused(code_of(method, inner), projections, norms)


def fused(cls: type[nn.Module]) -> Fused | str:
    return _fused(inspect.unwrap(cls.forward), tuple(rotary.called_functions(cls)))
