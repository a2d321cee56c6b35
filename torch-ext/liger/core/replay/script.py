"""Builds a function from straight-line Python, with dead-code elimination and a `del` after each last use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Statement(NamedTuple):
    code: str
    uses: Sequence[str]  # the variables that must be alive while it runs
    defines: Sequence[str] = ()
    pure: bool = False  # whether it may be dropped if nothing uses what it defines


class Script:
    """The statements of a function, and the constants that they refer to.

    Constants appear in the source by name. So scripts that differ only in their sizes have the same source,
    which Python compiles once.
    """

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self._constants: list[object] = []
        self._variable_count = 0

    def constant(self, value: object) -> str:
        """A name by which the source can refer to `value`."""
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def new_variable(self) -> str:
        self._variable_count += 1
        return f"v{self._variable_count}"

    def live_lines(self, final: Statement) -> list[str]:
        """The source of the statements that have a side effect or that `final` needs, and then of `final`."""
        defined = {name for statement in self.statements for name in statement.defines}
        lines, live = [final.code], set(final.uses)
        for code, uses, defines, pure in reversed(self.statements):
            if pure and live.isdisjoint(defines):
                continue
            last_used = [name for name in (*uses, *defines) if name not in live and name in defined]
            lines.append(f"{code}; del {', '.join(dict.fromkeys(last_used))}" if last_used else code)
            live.update(uses)
        return lines[::-1]

    def compile(self, lines: Sequence[str]) -> Callable[..., Any]:
        """The function `replay(tensors)` that has this body, as a closure over the constants."""
        return _closure_factory("\n        ".join(lines), len(self._constants))(*self._constants)


@functools.lru_cache(256)
def _closure_factory(body: str, constant_count: int) -> Callable[..., Any]:
    names = ", ".join(f"c{i}" for i in range(constant_count))
    source = f"def bind({names}):\n    def replay(tensors):\n        {body}\n    return replay"
    namespace: dict[str, Any] = {}
    exec(compile(source, "<liger replay>", "exec"), namespace)
    return namespace["bind"]
