"""Runs a piece of a model against our reference, on small CPU inputs, without disturbing anything."""

from __future__ import annotations

import copy
import inspect
import itertools
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")

_NOT_COPIED = ("forward", "_compiled_call_impl")
_MACHINERY = frozenset(vars(nn.Module()))


def isolated(probe: Callable[[torch.Generator], T]) -> T | str:
    """The result of `probe`, or what it raised.

    A probe can be due in the middle of a forward pass. A new thread is free of that pass's grad
    mode, autocast, default device, dispatch modes and checkpointing hooks.
    """

    def run() -> T | str:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return probe(torch.Generator().manual_seed(0))
            except Exception as error:  # the model's code may raise anything on our inputs
                return f"it could not be run on a small input ({type(error).__name__}: {error})"

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def specimen(module: nn.Module, **children: nn.Module) -> nn.Module:
    """A copy in training mode, with its class's `forward`, no hooks, and `children` replaced."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    for name, value in vars(module).items():
        if name not in _NOT_COPIED:
            vars(twin).setdefault(name, value)
    twin._parameters, twin._buffers = copy.copy(module._parameters), copy.copy(module._buffers)
    for name, child in module._modules.items():
        twin._modules[name] = (
            children[name] if name in children else None if child is None else specimen(child)
        )
    return twin


def fingerprint(module: nn.Module) -> Any:
    """Equal for modules whose specimens behave alike: what is not a plain value must be the same object."""
    tensors = itertools.chain(module._parameters.items(), module._buffers.items())
    return (
        type(module),
        tuple(
            (name, _identity(value))
            for name, value in vars(module).items()
            if name not in _NOT_COPIED and name not in _MACHINERY
        ),
        tuple((name, None if t is None else shape(t)) for name, t in tensors),
        tuple((name, fingerprint(child)) for name, child in module.named_children()),
    )


def _identity(value: object) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return (type(value), value) if isinstance(value, (int, float, str)) else id(value)


def shape(parameter: Tensor) -> tuple[int, ...]:
    """ZeRO-3 leaves a parameter empty, and keeps its shape beside it."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def inputs(module: nn.Module) -> int:
    return len(inspect.signature(type(module).forward).parameters) - 1


def noise(generator: torch.Generator, *shape: int) -> Tensor:
    """DeepSpeed's `zero.Init` changes the device and the dtype of new tensors, in every thread."""
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").float()


def rows_of_every_size(generator: torch.Generator, width: int) -> Tensor:
    """(2, 3, width). The small rows show where eps goes, and the large ones show a clamp."""
    sizes = torch.tensor([1e-3, 0.05, 1, 2, 30, 3e3], device="cpu").float()
    return noise(generator, 2, 3, width) * sizes.view(2, 3, 1)


def behaviour(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
    """`outputs`, followed by the leaves' gradients for a fixed, irregular incoming one."""
    upstream = [
        torch.arange(y.numel(), device="cpu").view(y.shape).float().sin().to(y.dtype) for y in outputs
    ]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def agree(theirs: Sequence[Tensor], ours: Sequence[Tensor], outliers: float = 0.0) -> bool:
    """Equal shapes and dtypes, and values within fp32 noise of their row's largest.

    That is far less than one rounding to bf16, so it tells rounding orders apart. A different
    order of summation flips a few such roundings too: `outliers` is the share allowed.
    """
    for a, b in zip(theirs, ours):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        close = (a.float() - b.float()).abs() <= 2e-5 * b.float().abs().amax(-1, keepdim=True)
        if (~close).sum() > outliers * close.numel():
            return False
    return len(theirs) == len(ours)
