"""Looks for obstacles to dropping the padding without a rerun of the decoder, for sharded models.

Under FSDP or ZeRO-3, each call of a layer all-gathers its weights. A rank that ran the decoder a second time
would wait for ever for a rank that does not, such as one whose batch has no padding. So in a rehearsal each
layer is called once, as usual. Within that call it tries its packed plan, which probes its children, and then
runs on the padded batch.

A rehearsal keeps the padding for one call, and runs each layer that calls a child twice. So it is used
only where a rerun is unsafe.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor, nn

from ...core import activity
from ...core.modules import instance_forward
from ...core.torch_private import is_compiled, outside_checkpoints
from ...recognition.verdict import valid_guards_of
from ..transformers_private import collected_lists
from .batch import Batch, DecoderState


class Rehearsal(Batch):
    """A dry call in which the children are probed too."""

    def __init__(
        self, state: DecoderState, real: Tensor, returns_hidden_states: bool, kind_of_call: Hashable
    ) -> None:
        super().__init__(state, real, dry=True, returns_hidden_states=returns_hidden_states)
        self.kind_of_call = kind_of_call  # the decoder files the outcome under this


def _structure_of(decoder: nn.Module) -> list[tuple[object, ...]]:
    """What decides, besides hooks and guards, which children a plan calls and how they are probed."""
    return [
        (module, module.training, type(module).forward, instance_forward(module), is_compiled(module))
        for module in decoder.modules()
    ]


class Outcome:
    """The obstacle that a rehearsal has met, or None. It counts only while the decoder stays as it was."""

    def __init__(self, decoder: nn.Module, obstacle: str | None) -> None:
        self.obstacle = obstacle
        self._structure = _structure_of(decoder)
        self._guards = [guard for module in decoder.modules() for guard in valid_guards_of(module)]

    def holds(self, decoder: nn.Module) -> bool:
        """Whether no layer can get another plan, and no child another verdict, than in the rehearsal."""
        return _structure_of(decoder) == self._structure and all(guard.holds() for guard in self._guards)


class Obstructed(Exception):
    """Ends a layer's rehearsal before a child that has failed its probe can run."""


@contextlib.contextmanager
def without_side_effects(device: torch.device) -> Iterator[None]:
    """Run a rehearsal without gradients, and leave the RNG and transformers' collected outputs as they were.

    Autocast's cache is off, or the real pass would reuse a cast weight that has no gradient.
    """
    lists, cache_was_enabled = (
        [(found, len(found)) for found in collected_lists()],
        torch.is_autocast_cache_enabled(),
    )
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            outside_checkpoints(),
            activity.paused(),
            torch.no_grad(),
            contextlib.suppress(Obstructed),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(cache_was_enabled)
        for found, length in lists:
            del found[length:]
