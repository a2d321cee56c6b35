"""Counts Triton's launches, whether they go through Triton or are remembered or replayed."""

import contextlib
from collections import Counter

_counters = []


def _name(kernel, arguments):
    """`op.kernel`, and for the row kernel its formula and direction."""
    *_, folder, file = f".{kernel.fn.__module__}".split(".")
    name = f"{folder if file.endswith('kernel') else file}.{kernel.fn.__name__}"
    if name != "rows.over_rows":
        return name
    formula = next(argument.fn.__name__ for argument in arguments if hasattr(argument, "fn"))
    return f"{formula[1:].removesuffix('_backward')}._{'forward' if arguments[2] is None else 'backward'}"


def _count(kernel, arguments):
    for counter in _counters:
        counter[_name(kernel, arguments)] += 1


class _Counted:
    """A compiled kernel whose launcher counts."""

    def __init__(self, kernel, compiled):
        self.source, self.compiled = kernel, compiled

    def __getattr__(self, name):
        return getattr(self.compiled, name)

    def run(self, *arguments):
        _count(self.source, arguments[9:])  # after the grid, the stream and five handles
        self.compiled.run(*arguments)


def install():
    """Before the first launch, as any build of ours may remember it for a later test."""
    from triton.runtime.jit import KernelInterface

    stock = KernelInterface.__getitem__

    def with_grid(kernel, grid):
        def launch(*arguments, **options):
            _count(kernel, arguments)
            compiled = stock(kernel, grid)(*arguments, **options)
            return None if compiled is None else _Counted(kernel, compiled)

        return launch

    KernelInterface.__getitem__ = with_grid


@contextlib.contextmanager
def counting():
    _counters.append(Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()
