"""What the layers of a decoder share during one call of it."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...blocks.packing import Packing, Sequences
from ...blocks.plan import Plan
from ...core.graphs import Graphs, why_no_graphs
from ...core.torch_private import is_watched_by_autograd, version_if_known

KEYWORD = "liger_batch"

#: The tokens are rounded up to a multiple, so that recorded launches and graphs are used again. It is the
#: largest of these that is a small part of the batch, and takes a layer's forward no more than those seconds.
_BUCKETS, _BUCKET_SHARE, _BUCKET_SECONDS = (64, 128, 256), 1 / 8, 50e-6
#: Roughly: the FLOP/s of one multiprocessor in 16 bits, by the card's major version; and the CPU's seconds
#: for launching a layer's forward, without and with adapters.
_RATES, _OTHER_RATE = {9: 5e12, 10: 1e13}, 2e12
_LAUNCH_SECONDS = (0.25e-3, 1.2e-3)


class Switches:
    """A decoder's switches, and what it remembers from call to call. None means "where that is right"."""

    def __init__(
        self, unpad: bool | None, cuda_graphs: bool | None, trainer: weakref.ref[Any] | None
    ) -> None:
        self.unpad, self.cuda_graphs, self.trainer = unpad, cuda_graphs, trainer
        self.graphs: dict[torch.device, Graphs] = {}
        self.obstacle: str | None = None  # why a layer could not do without its padding in the last call
        self.padding_got_gradient: Tensor | bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Switches:
        return Switches(self.unpad, self.cuda_graphs, self.trainer)


class _Handover(NamedTuple):
    """A layer's result in both forms. If it reaches the next layer untouched, that takes the packed one."""

    padded: Tensor
    version: int | None
    node: Any
    packed: Tensor


def _seconds_for_a_token(plan: Plan, device: torch.device) -> float:
    projections = [source.projection for source in plan.sources if source.projection is not None]
    flops = 2 * sum(p.in_features * p.out_features for p in projections)
    card = torch.cuda.get_device_properties(device)
    return flops / (card.multi_processor_count * _RATES.get(card.major, _OTHER_RATE))


def _is_bound_by_cpu(plan: Plan, tokens: int, device: torch.device) -> bool:
    adapted = any(s.projection is not None and s.projection.adapter is not None for s in plan.sources)
    return tokens * _seconds_for_a_token(plan, device) < _LAUNCH_SECONDS[adapted]


def _bucket(plan: Plan, tokens: int, device: torch.device) -> int:
    seconds = _seconds_for_a_token(plan, device)
    fitting = (n for n in _BUCKETS if n <= _BUCKET_SHARE * tokens and n * seconds <= _BUCKET_SECONDS)
    return max(fitting, default=_BUCKETS[0])


class Batch:
    """`real` marks the tokens that are no padding, on the CPU. It is None if all are.

    In a `dry` call no layer packs: each only says whether it could have.
    """

    def __init__(self, switches: Switches, real: Tensor | None, dry: bool, shows_layers: bool) -> None:
        self.switches, self.real, self.dry = switches, real, dry
        self.shows_layers = shows_layers  # whether the caller gets each layer's result
        self.seen: set[nn.Module] = set()
        self.packed = self.skipped_mask = False  # whether any layer has done so
        self.obstacle: str | None = None
        self.why_launched: str | None = "its layers did not run by their plans"
        self.handover: _Handover | None = None
        self._packing: Packing | None = None
        self._wants_graphs: bool | None = None
        self._graphs: dict[torch.device, Graphs | None] = {}
        self._sequences: dict[int, tuple[Tensor | None, Sequences | None]] = {}
        self._tables: dict[int, tuple[Tensor, int | None, Tensor]] = {}

    def object(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def wants_graphs(self, x: Tensor, plan: Plan) -> bool:
        if self._wants_graphs is None:
            switch, tokens = self.switches.cuda_graphs, x.shape[:2].numel()
            reason = "switched off" if switch is False else why_no_graphs(x.device)
            if reason is None and switch is None:
                if not _is_bound_by_cpu(
                    plan, tokens if self.real is None else int(self.real.sum()), x.device
                ):
                    reason = "the device is the bottleneck, so they would gain nothing"
            self._wants_graphs = reason is None
            self.why_launched = (
                reason or "its layers call code that is not ours, such as experts or attention"
            )
        return self._wants_graphs

    def packing(self, x: Tensor, plan: Plan) -> Packing:
        if self._packing is None:
            real = torch.ones(x.shape[:2], dtype=torch.bool, device="cpu") if self.real is None else self.real
            rounds = self.wants_graphs(x, plan) or (x.is_cuda and self.real is not None)
            self._packing = Packing(real, x.device, _bucket(plan, int(real.sum()), x.device) if rounds else 1)
        return self._packing

    def graphs(self, packing: Packing, device: torch.device) -> Graphs | None:
        """For a layer that is a pure function."""
        if self._wants_graphs and device not in self._graphs:
            known = self.switches.graphs
            graphs = known.get(device) or known.setdefault(device, Graphs(device))
            self.why_launched = graphs.refusal(packing.tokens)
            self._graphs[device] = graphs if self.why_launched is None else None
        return self._graphs.get(device)

    def sequences(self, packing: Packing, mask: Tensor | None, device: torch.device) -> Sequences | None:
        if id(mask) not in self._sequences:
            self._sequences[id(mask)] = mask, packing.sequences(mask, device)
        found = self._sequences[id(mask)][1]
        if found is None or found.bounds.device == device:
            return found
        return found._replace(bounds=found.bounds.to(device), longest=found.longest.to(device))

    def table(self, packing: Packing, table: Tensor) -> Tensor:
        """Packs an argument that most layers are given alike, such as the rotary angles."""
        known, version = self._tables.get(id(table)), version_if_known(table)
        if known is not None and known[1] == version:
            return known[2]
        packed = packing.pack(table)
        if not table.requires_grad and len(self._tables) < 8:
            self._tables[id(table)] = table, version, packed
        return packed

    def hidden_states(self, packing: Packing, x: Tensor) -> Tensor:
        last, self.handover = self.handover, None
        if last is not None and last.padded is x and last.node is x.grad_fn and not is_watched_by_autograd(x):
            if last.version is not None and last.version == version_if_known(x):
                return last.packed
        return packing.pack(x)

    def hand_over(self, padded: Tensor, packed: Tensor) -> None:
        self.handover = _Handover(padded, version_if_known(padded), padded.grad_fn, packed)
