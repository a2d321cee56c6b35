"""Proves from a hook's bytecode that it never reads an argument, such as the head's output."""

from __future__ import annotations

import dis
import functools
import inspect
from types import CodeType, FunctionType, MethodType

#: Names through which a function can reach its arguments without naming them.
_INTROSPECTION = frozenset(("locals", "vars", "eval", "exec", "currentframe", "_getframe", "breakpoint"))


@functools.lru_cache(256)
def _reads_argument(code: CodeType, position: int) -> bool:
    """Whether the code may touch the positional argument at `position`, be it named or part of `*args`."""
    if position >= code.co_argcount and not code.co_flags & inspect.CO_VARARGS:
        return False
    name = code.co_varnames[
        position if position < code.co_argcount else code.co_argcount + code.co_kwonlyargcount
    ]
    # Since Python 3.13 one instruction may load two variables, and its `argval` is then a tuple.
    used = [step.argval for step in dis.get_instructions(code) if "FAST" in step.opname]
    mentioned = any(name == value or (isinstance(value, tuple) and name in value) for value in used)
    return mentioned or name in code.co_cellvars or not _INTROSPECTION.isdisjoint(code.co_names)


def ignores_argument(hook: object, position: int) -> bool:
    """Whether a callable is sure never to touch its positional argument at `position`."""
    if isinstance(hook, MethodType):
        return ignores_argument(hook.__func__, position + 1)
    if isinstance(hook, functools.partial):
        return ignores_argument(hook.func, position + len(hook.args))
    if isinstance(hook, FunctionType):
        return not _reads_argument(hook.__code__, position)
    call = type(hook).__call__
    return isinstance(call, FunctionType) and ignores_argument(call, position + 1)
