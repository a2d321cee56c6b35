"""Tests whether the padding matters to a child that a plan calls, such as a router with its experts.

A child that gets packed tokens must treat each token by itself. One that gets the padded batch, with zeros as
padding, must ignore the padding. The probe runs the real child on its own weights, and restores its state
afterwards. A verdict holds while the child's code and settings are unchanged.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor, nn

from ...blocks.packing import Packing
from ...core import activity
from ...core.autograd import autocast_dtype
from ...core.modules import has_foreign_forward, instance_forward
from ...core.torch_private import outside_checkpoints
from ...recognition.guards import Guard, Identity
from ...recognition.verdict import unshared_verdict
from ..transformers_private import collecting_nothing

#: Calls the child with the given tensors in place of its per-token inputs, and returns its first result.
RunChild = Callable[[Sequence[Tensor]], Tensor]

_TOKENS = 64
_IS_TRAINING = operator.attrgetter("training")


class _PaddingVerdicts:
    """For each kind of call: why the child needs the padding, or None."""

    def __init__(self, _: nn.Module, guard: Guard) -> None:
        self.guard = guard
        self.found: dict[Hashable, str | None] = {}


def _verdicts_of(child: nn.Module) -> _PaddingVerdicts | str:
    return unshared_verdict(child, _PaddingVerdicts, Guard)


class _NeedsPadding(Exception):
    """Ends a probe, with the reason."""


@contextlib.contextmanager
def _restoring_state(child: nn.Module, guard: Guard) -> Iterator[None]:
    """Run the child outside checkpoints and the report. If it has changed its state, undo that and refuse."""
    buffers = [(buffer, buffer.clone()) for buffer in child.buffers()]
    modes, cache_was_enabled = [(m, m.training) for m in child.modules()], torch.is_autocast_cache_enabled()
    # In inference mode an `autograd.Function` would try to save inference tensors, which is an error.
    with_grad = not torch.is_inference_mode_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            outside_checkpoints(),
            collecting_nothing(),
            activity.paused(),
            torch.set_grad_enabled(with_grad),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(cache_was_enabled)
        for module, training in modes:
            module.training = training
        changed = [(buffer, before) for buffer, before in buffers if not torch.equal(buffer, before)]
        for buffer, before in changed:
            buffer.data.copy_(before)
        if changed or not guard.holds():
            guard.restore()
            raise _NeedsPadding("keeps statistics of the tokens that it sees")


def _run_child(run: RunChild, xs: Sequence[Tensor]) -> tuple[Tensor, bool]:
    """The child's result, and whether it drew random numbers. The RNG is restored, so all runs draw alike."""
    device = xs[0].device
    devices = [] if device.type == "cpu" else [device]

    def states() -> list[Tensor]:
        return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in devices)]

    with torch.random.fork_rng(devices, device_type=device.type):
        leaves, before = [x.detach().requires_grad_(x.is_floating_point()) for x in xs], states()
        y = run([leaf.clone() for leaf in leaves])
        drew = not all(map(torch.equal, before, states()))
    if y.requires_grad and leaves[0].requires_grad:
        # An auxiliary loss that a custom backward injects shows as a gradient for an incoming gradient of 0.
        (gradient,) = torch.autograd.grad(y, leaves[0], torch.zeros_like(y), materialize_grads=True)
        if gradient.any():
            raise _NeedsPadding("adds a loss of its own to the gradient")
    return y.detach(), drew


def _agree(found: Tensor, expected: Tensor, x: Tensor) -> bool:
    """Whether each row is equal, up to what another order of summation can change."""
    low_precision = x.is_cuda or x.itemsize < 4 or autocast_dtype(x) is not None
    found, expected = found.float(), expected.float()
    return bool(
        ((found - expected).norm(dim=-1) <= (1e-2 if low_precision else 1e-4) * expected.norm(dim=-1)).all()
    )


def _noise(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like)


def _check_tokenwise(child: nn.Module, run: RunChild, xs: Sequence[Tensor], packing: Packing) -> None:
    """Check that a token's result is the same among random tokens as among copies of itself.

    Among its copies it has other neighbours and positions, and overflows any expert's capacity.
    """
    dims = [d for d in (1, 2) if all(d < x.dim() - 1 and x.shape[d] == packing.tokens for x in xs)]
    if not dims:
        raise _NeedsPadding("is given the tokens in a shape that we do not know")
    for dim in dims:
        mixed = [_noise(x, (*x.shape[:dim], _TOKENS, *x.shape[dim + 1 :])) for x in xs]
        y, drew = _run_child(run, mixed)
        if drew:  # dropout, or a router's jitter
            child.eval()
            y, _ = _run_child(run, mixed)
        copies, _ = _run_child(run, [x.narrow(dim, _TOKENS // 2, 1).expand_as(x).contiguous() for x in mixed])
        if y.dim() <= dim + 1 or y.shape[dim] != _TOKENS:
            raise _NeedsPadding("returns the tokens in a shape that we do not know")
        if not _agree(copies, y.narrow(dim, _TOKENS // 2, 1), xs[0]):
            raise _NeedsPadding("mixes tokens, and is given no mask")


def _check_ignores_padding(child: nn.Module, run: RunChild, xs: Sequence[Tensor], packing: Packing) -> None:
    """Check, on the real batch, that noise in the padding does not change the real tokens' results."""
    real = packing.real.to(xs[0].device)
    noisy = [torch.where(real.view(*real.shape, *[1] * (x.dim() - 2)), x, _noise(x, x.shape)) for x in xs]
    (y, _), (other, _) = _run_child(run, xs), _run_child(run, noisy)
    if y.shape[:2] != real.shape or not _agree(other[real], y[real], xs[0]):
        raise _NeedsPadding("lets the padding reach the real tokens")


def _kind_of_call(child: nn.Module, guard: Guard, packed: bool, padding_before_tokens: bool) -> Hashable:
    """All that a verdict depends on and the guard leaves out, such as modes and the child's own `forward`."""
    return (
        packed,
        not packed and padding_before_tokens,
        torch.is_inference_mode_enabled(),
        has_foreign_forward(child) and Identity(instance_forward(child)),
        child.training,
        *map(_IS_TRAINING, guard.followed),
    )


def known_reason(child: nn.Module, packed: bool, padding_before_tokens: bool) -> str | None:
    """`why_padding_matters`, as far as it is known without running the child."""
    verdicts = _verdicts_of(child)
    if isinstance(verdicts, str):
        return verdicts.removeprefix("it ")
    return verdicts.found.get(_kind_of_call(child, verdicts.guard, packed, padding_before_tokens))


def why_padding_matters(
    child: nn.Module, packed: bool, run: RunChild, xs: Sequence[Tensor], packing: Packing
) -> str | None:
    """Why the child needs the real padding, or None. It is probed once for each kind of call.

    `packed` says whether it gets the packed row, or the padded batch with zeros as padding.
    """
    verdicts = _verdicts_of(child)
    if isinstance(verdicts, str):
        return verdicts.removeprefix("it ")
    kind = _kind_of_call(child, verdicts.guard, packed, packing.has_padding_before_tokens)
    if kind not in verdicts.found:
        try:
            with _restoring_state(child, verdicts.guard):
                (_check_tokenwise if packed else _check_ignores_padding)(child, run, xs, packing)
            verdicts.found[kind] = None
        except _NeedsPadding as refusal:
            verdicts.found[kind] = str(refusal)
    return verdicts.found[kind]
