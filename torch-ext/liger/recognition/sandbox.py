"""Runs a model's code for a probe or a trace, without disturbing the model or a forward pass under way."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import nn

from ..core.torch_private import buffers_of, children_of, parameters_of, redirect_calls
from .op_monitor import NotRecognised

T = TypeVar("T")

COULD_NOT_RUN = "it could not be run on a small input"


def run_isolated(probe: Callable[[], T]) -> T | str:
    """Run `probe` in a new thread. Returns its result; or, if it raises, the reason as a string.

    A probe can fall due in the middle of a forward pass. A new thread is free of that pass's grad mode,
    autocast, default device, dispatch modes and saved-tensor hooks.
    """

    def run() -> T | str:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return probe()
            except NotRecognised as reason:
                return str(reason)
            except Exception as error:  # the model's code may raise anything on our inputs
                return f"{COULD_NOT_RUN} ({type(error).__name__}: {error})"

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


@contextlib.contextmanager
def autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """Autocast to `dtype` on the CPU, or none for None. Use it only inside `run_isolated`.

    It also sets CUDA's flags, because `torch.is_autocast_enabled()` without a device reads those.
    """
    torch.set_autocast_enabled("cuda", dtype is not None)
    torch.set_autocast_dtype("cuda", dtype or torch.float16)
    try:
        with torch.autocast("cpu", dtype, dtype is not None, cache_enabled=False):
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)


def sandbox_copy(
    module: nn.Module, copy_child: Callable[[str, nn.Module], nn.Module | None] | None = None
) -> nn.Module:
    """A copy of the module that shares its tensors, has no hooks, and runs its class's `forward`.

    Its attributes can be changed freely. The children are copied in the same way, or by `copy_child`.
    """
    sandboxed = object.__new__(type(module))
    nn.Module.__init__(sandboxed)
    vars(sandboxed).update({**vars(module), **vars(sandboxed), "training": module.training})
    vars(sandboxed).pop("forward", None)
    parameters_of(sandboxed).update(parameters_of(module))
    buffers_of(sandboxed).update(buffers_of(module))
    for name, child in children_of(module).items():
        children_of(sandboxed)[name] = (
            None if child is None else copy_child(name, child) if copy_child else sandbox_copy(child)
        )
    redirect_calls(sandboxed, sandboxed.forward)  # bypasses global module hooks too
    return sandboxed


class Snapshot:
    """The attributes of a sandboxed module and its children. `check` raises if any has been written since."""

    def __init__(self, sandboxed: nn.Module) -> None:
        tables = [
            t for m in sandboxed.modules() for t in (vars(m), parameters_of(m), buffers_of(m), children_of(m))
        ]
        self.tables = [(table, dict(table)) for table in tables]

    def check(self) -> None:
        for now, before in self.tables:
            for name in now.keys() | before.keys():
                if name not in now or name not in before or now[name] is not before[name]:
                    raise NotRecognised(f"it writes its attribute {name}")
