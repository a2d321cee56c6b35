"""Finds the obstacles to dropping the padding without ever having to repeat the decoder's call.

Sharded layers gather their weights each time they are called. A rank that repeated them would wait for ever
for one whose batch has no padding. So each layer tries its packed plan within its one call, and then runs on
the padded batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ...core import activity
from ...core.torch_private import outside_checkpoints
from ..transformers_private import collected_lists
from .batch import Batch


class Rehearsal(Batch):
    """A dry call in which the children are probed too."""


class Obstructed(Exception):
    """Ends a layer's trial before a child that has failed its probe can run."""


@contextlib.contextmanager
def trial(device: torch.device) -> Iterator[None]:
    """Leaves no random numbers drawn, no outputs collected, and no cast without a gradient in the cache."""
    lists, caches = [(found, len(found)) for found in collected_lists()], torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            outside_checkpoints(),
            activity.unnoted(),
            torch.no_grad(),
            contextlib.suppress(Obstructed),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        for found, length in lists:
            del found[length:]
