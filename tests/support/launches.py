"""Counts kernel launches: through Triton's own path, through the launch cache, and in bound launches."""

import contextlib
import copy
from collections import Counter

_counters = []


def _launch_name(kernel, arguments):
    """A launch's name: `op.kernel`, or for the row kernel `formula._forward` or `formula._backward`."""
    *_, folder, file = f".{kernel.fn.__module__}".split(".")
    name = f"{folder if file.endswith('kernel') else file}.{kernel.fn.__name__}"
    if name != "rows.over_rows":
        return name
    formula = next(argument.fn.__name__ for argument in arguments if hasattr(argument, "fn"))
    return f"{formula[1:].removesuffix('_backward')}._{'forward' if arguments[2] is None else 'backward'}"


def kernel_arguments(given):
    """The kernel's own arguments, out of all that Triton's compiled launcher receives."""
    import triton

    return given[13:] if triton.__version__.startswith("3.6.") else given[-1]


def _count(kernel, arguments):
    for counter in _counters:
        counter[_launch_name(kernel, arguments)] += 1


class _CountedKernel:
    """Wraps a compiled kernel, so that direct calls of its launcher are counted too."""

    def __init__(self, kernel, compiled):
        self.source, self.compiled = kernel, compiled

    def __getattr__(self, name):
        return getattr(self.compiled, name)

    @property
    def run(self):
        wrapper = copy.copy(self.compiled.run)
        launch, kernel = wrapper.launch, self.source

        def counted(*arguments):
            _count(kernel, kernel_arguments(arguments))
            launch(*arguments)

        wrapper.launch = counted
        return wrapper


def install():
    """Monkeypatches `kernel[grid]`. Call it before any launch, since launchers are cached across tests."""
    from triton.runtime.jit import KernelInterface

    stock = KernelInterface.__getitem__

    def with_grid(kernel, grid):
        def launch(*arguments, **options):
            _count(kernel, arguments)
            compiled = stock(kernel, grid)(*arguments, **options)
            return None if compiled is None else _CountedKernel(kernel, compiled)

        return launch

    KernelInterface.__getitem__ = with_grid


@contextlib.contextmanager
def counting():
    _counters.append(Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()
