"""Tests whether padding matters to a child that a plan calls as it is, such as a router with its experts.

The child runs on its own weights, and no trace of that is left. A verdict holds while the child's code and
settings are unchanged.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...blocks.packing import Packing
from ...core import activity
from ...core.autograd import autocast_dtype
from ...core.torch_private import outside_checkpoints
from ...recognition.guards import Guard
from ...recognition.verdict import own_verdict
from ..transformers_private import collecting_nothing

#: Calls the child with these in the place of its tensors of tokens, and gives its first result.
Run = Callable[[Sequence[Tensor]], Tensor]

_TOKENS = 64


class Verdicts:
    """By kind of call: why the child needs the padding, or None."""

    def __init__(self, _: nn.Module, guard: Guard) -> None:
        self.guard, self.found = guard, {}  # type: Guard, dict[Any, str | None]


def verdicts_of(child: nn.Module) -> Verdicts | str:
    return own_verdict(child, Verdicts, Guard)


class _Refusal(Exception):
    pass


@contextlib.contextmanager
def _without_trace(child: nn.Module, guard: Guard) -> Iterator[None]:
    buffers = [(buffer, buffer.clone()) for buffer in child.buffers()]
    modes, caches = [(m, m.training) for m in child.modules()], torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with outside_checkpoints(), collecting_nothing(), activity.unnoted(), torch.enable_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        for module, training in modes:
            module.training = training
        changed = [(buffer, before) for buffer, before in buffers if not torch.equal(buffer, before)]
        for buffer, before in changed:
            buffer.data.copy_(before)
        if changed or not guard.holds():
            guard.restore()
            raise _Refusal("keeps statistics of the tokens that it sees")


def _result(run: Run, xs: Sequence[Tensor]) -> tuple[Tensor, bool]:
    """Also whether it drew random numbers. Each call draws the same."""
    device = xs[0].device
    devices = [] if device.type == "cpu" else [device]

    def states() -> list[Tensor]:
        return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in devices)]

    with torch.random.fork_rng(devices, device_type=device.type):
        leaves, before = [x.detach().requires_grad_(x.is_floating_point()) for x in xs], states()
        y = run([leaf.clone() for leaf in leaves])
        drew = not all(map(torch.equal, before, states()))
    if y.requires_grad and leaves[0].requires_grad:
        (gradient,) = torch.autograd.grad(y, leaves[0], torch.zeros_like(y), materialize_grads=True)
        if gradient.any():
            raise _Refusal("adds a loss of its own to the gradient")
    return y.detach(), drew


def _agree(found: Tensor, expected: Tensor, x: Tensor) -> bool:
    """In each row, up to what another order of summation can do."""
    rough = x.is_cuda or x.itemsize < 4 or autocast_dtype(x) is not None
    found, expected = found.float(), expected.float()
    return bool(((found - expected).norm(dim=-1) <= (1e-2 if rough else 1e-4) * expected.norm(dim=-1)).all())


def _noise(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like)


def _check_tokenwise(child: nn.Module, run: Run, xs: Sequence[Tensor], packing: Packing) -> None:
    """A token among copies of itself overflows any expert's capacity, and has other neighbours and places."""
    dims = [d for d in (1, 2) if all(d < x.dim() - 1 and x.shape[d] == packing.tokens for x in xs)]
    if not dims:
        raise _Refusal("is given the tokens in a shape that we do not know")
    for dim in dims:
        mixed = [_noise(x, (*x.shape[:dim], _TOKENS, *x.shape[dim + 1 :])) for x in xs]
        y, drew = _result(run, mixed)
        if drew:  # dropout, or a router's jitter
            child.eval()
            y, _ = _result(run, mixed)
        copies, _ = _result(run, [x.narrow(dim, _TOKENS // 2, 1).expand_as(x).contiguous() for x in mixed])
        if y.dim() <= dim + 1 or y.shape[dim] != _TOKENS:
            raise _Refusal("returns the tokens in a shape that we do not know")
        if not _agree(copies, y.narrow(dim, _TOKENS // 2, 1), xs[0]):
            raise _Refusal("mixes tokens, and is given no mask")


def _check_blind(child: nn.Module, run: Run, xs: Sequence[Tensor], packing: Packing) -> None:
    """On the batch itself: the real tokens' results are the same, whatever stands in the padding."""
    real = packing.real.to(xs[0].device)
    noisy = [torch.where(real.view(*real.shape, *[1] * (x.dim() - 2)), x, _noise(x, x.shape)) for x in xs]
    (y, _), (other, _) = _result(run, xs), _result(run, noisy)
    if y.shape[:2] != real.shape or not _agree(other[real], y[real], xs[0]):
        raise _Refusal("lets the padding reach the real tokens")


def kind_of_call(child: nn.Module, packed: bool, padding_before_tokens: bool) -> Any:
    return packed, not packed and padding_before_tokens, child.training, torch.is_inference_mode_enabled()


def why_padding_matters(
    child: nn.Module, packed: bool, run: Run, xs: Sequence[Tensor], packing: Packing
) -> str | None:
    """`packed` says that the child gets the packed row, and not the padded batch with zeros as padding."""
    verdicts, kind = verdicts_of(child), kind_of_call(child, packed, packing.has_padding_before_tokens)
    if isinstance(verdicts, str):
        return verdicts.removeprefix("it ")
    if kind not in verdicts.found:
        try:
            with _without_trace(child, verdicts.guard):
                (_check_tokenwise if packed else _check_blind)(child, run, xs, packing)
            verdicts.found[kind] = None
        except _Refusal as refusal:
            verdicts.found[kind] = str(refusal)
    return verdicts.found[kind]
