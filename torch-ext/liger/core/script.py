"""Straight-line Python that has no dead steps, and frees each value after its last use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Step(NamedTuple):
    code: str
    uses: Sequence[str]
    defines: Sequence[str] = ()
    pure: bool = False  # it may be dropped if nothing uses what it defines


class Script:
    """Constants have names, so scripts that differ only in sizes share their source and its compilation."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: list[Any] = []
        self.variables = 0

    def constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def variable(self) -> str:
        self.variables += 1
        return f"v{self.variables}"

    def lines(self, result: Step) -> list[str]:
        """The steps that `result` or a side effect needs, and then `result`."""
        defined = {name for step in self.steps for name in step.defines}
        lines, live = [result.code], set(result.uses)
        for code, uses, defines, pure in reversed(self.steps):
            if pure and live.isdisjoint(defines):
                continue
            last_used = [name for name in (*uses, *defines) if name not in live and name in defined]
            lines.append(f"{code}; del {', '.join(dict.fromkeys(last_used))}" if last_used else code)
            live.update(uses)
        return lines[::-1]

    def function(self, lines: Sequence[str]) -> Callable[..., Any]:
        """`def replay(tensors)` with that body."""
        return _compiled("\n        ".join(lines), len(self.constants))(*self.constants)


@functools.lru_cache(256)
def _compiled(body: str, constants: int) -> Callable[..., Any]:
    names = ", ".join(f"c{i}" for i in range(constants))
    source = f"def bind({names}):\n    def replay(tensors):\n        {body}\n    return replay"
    namespace: dict[str, Any] = {}
    exec(compile(source, "<liger replay>", "exec"), namespace)
    return namespace["bind"]
