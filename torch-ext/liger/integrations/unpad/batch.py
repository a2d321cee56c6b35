"""The state of unpadding: `DecoderState` lasts from call to call, and a `Batch` for one call of a decoder."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...blocks.packing import Packing, Sequences
from ...blocks.plan import Plan
from ...core.graphs import Graphs, why_no_graphs
from ...core.torch_private import is_gradient_observed, version_if_known

#: The keyword argument through which a decoder hands its layers the `Batch`.
KEYWORD = "liger_batch"

#: The number of packed tokens is rounded up to a multiple of one of these, so that shapes recur, and bound
#: launches and CUDA graphs are reused. `_bucket` picks it.
_BUCKETS = (64, 128, 256)
#: A bucket may be at most this share of the tokens, and add at most this much GPU time to a layer's forward.
_BUCKET_SHARE, _BUCKET_SECONDS = 1 / 8, 50e-6
#: The approximate 16-bit FLOP/s of one SM, by the major compute capability.
_SM_FLOPS, _OTHER_SM_FLOPS = {9: 5e12, 10: 1e13}, 2e12
#: The approximate CPU overhead of a layer's forward, without and with adapters.
_LAUNCH_SECONDS = (0.25e-3, 1.2e-3)


class DecoderState:
    """A decoder's switches, and what it remembers between calls.

    A switch of None, the default under a trainer, means "wherever that is right and faster".
    """

    def __init__(
        self, unpad: bool | None, cuda_graphs: bool | None, trainer: weakref.ref[Any] | None
    ) -> None:
        self.unpad, self.cuda_graphs, self.trainer = unpad, cuda_graphs, trainer
        self.graphs: dict[torch.device, Graphs] = {}
        self.obstacle: str | None = None  # why a layer needed the padding in the last padded call
        self.rehearsed: dict[Hashable, Any] = {}  # by kind of call, the `Outcome` of its last rehearsal
        # A tensor on the device until the next padded call reads it, so that backward needs no host sync.
        self.padding_got_gradient: Tensor | bool = False

    @property
    def is_cautious(self) -> bool:
        """Whether only a trainer's default has brought us here, so user code may read the padding."""
        return self.trainer is not None and not self.unpad

    def __deepcopy__(self, memo: dict[int, Any]) -> DecoderState:
        return DecoderState(self.unpad, self.cuda_graphs, self.trainer)


class _Handover(NamedTuple):
    """A layer's result, padded and packed. If the next layer gets it untouched, it need not pack it again."""

    padded: Tensor
    version: int | None  # the version counter of `padded`, which shows an in-place write
    node: Any  # its `grad_fn`
    packed: Tensor


class _PackedTable(NamedTuple):
    padded: Tensor
    version: int | None
    packed: Tensor


def _gpu_seconds_per_token(plan: Plan, device: torch.device) -> float:
    projections = [source.projection for source in plan.sources if source.projection is not None]
    flops = 2 * sum(p.in_features * p.out_features for p in projections)
    gpu = torch.cuda.get_device_properties(device)
    return flops / (gpu.multi_processor_count * _SM_FLOPS.get(gpu.major, _OTHER_SM_FLOPS))


def _is_cpu_bound(plan: Plan, tokens: int, device: torch.device) -> bool:
    """Whether launching the layer's forward takes longer than its GEMMs, so that a graph would pay."""
    adapted = any(s.projection is not None and s.projection.adapter is not None for s in plan.sources)
    return tokens * _gpu_seconds_per_token(plan, device) < _LAUNCH_SECONDS[adapted]


def _bucket(plan: Plan, tokens: int, device: torch.device) -> int:
    """The multiple to round the tokens up to: the largest whose extra rows cost little."""
    seconds = _gpu_seconds_per_token(plan, device)
    fitting = (n for n in _BUCKETS if n <= _BUCKET_SHARE * tokens and n * seconds <= _BUCKET_SECONDS)
    return max(fitting, default=_BUCKETS[0])


class Batch:
    """What the layers of a decoder share during one call. The first layer that asks for a part computes it.

    `real` marks the tokens that are not padding, on the CPU; it is None if there is no padding. In a `dry`
    call no layer packs, and each only reports whether it could have.
    """

    def __init__(
        self, state: DecoderState, real: Tensor | None, dry: bool, returns_hidden_states: bool
    ) -> None:
        self.state, self.real, self.dry = state, real, dry
        self.returns_hidden_states = returns_hidden_states  # whether the caller gets each layer's result
        self.seen: set[nn.Module] = set()  # the layers that have received this object
        self.packed = False  # whether any layer has run on packed tokens
        self.skipped_mask = False  # whether any has replaced a mask by variable-length attention
        self.obstacle: str | None = None  # why the first layer that needs the padding does so
        self.why_no_replay: str | None = "its layers did not run by their plans"
        self.handover: _Handover | None = None
        self._packing: Packing | None = None
        self._wants_graphs: bool | None = None
        self._graphs: dict[torch.device, Graphs | None] = {}
        # Both are keyed by a tensor's id, and keep the tensor alive so that the id cannot be reused.
        self._sequences: dict[tuple[int, int | None], tuple[Tensor | None, Sequences | None]] = {}
        self._tables: dict[int, _PackedTable] = {}

    def add_obstacle(self, reason: str) -> None:
        """Report that a layer needs the padding. No later layer packs, and the first reason is kept."""
        self.obstacle = self.obstacle or reason

    def wants_graphs(self, x: Tensor, plan: Plan) -> bool:
        """Whether CUDA graphs are switched on, possible and worth it for this batch."""
        if self._wants_graphs is None:
            switch, tokens = self.state.cuda_graphs, x.shape[:2].numel()
            reason = "switched off" if switch is False else why_no_graphs(x.device)
            if reason is None and switch is None:
                tokens = tokens if self.real is None else int(self.real.sum())
                if not _is_cpu_bound(plan, tokens, x.device):
                    reason = "the device is the bottleneck, so they would gain nothing"
            self._wants_graphs = reason is None
            self.why_no_replay = (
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
        """The graphs that replay a layer that is a single segment, or None if it is to be launched."""
        if self._wants_graphs and device not in self._graphs:
            known = self.state.graphs
            graphs = known.get(device) or known.setdefault(device, Graphs(device))
            self.why_no_replay = graphs.begin_pass(packing.tokens)
            self._graphs[device] = graphs if self.why_no_replay is None else None
        return self._graphs.get(device)

    def sequences(self, packing: Packing, mask: Tensor | None, device: torch.device) -> Sequences | None:
        """The sequences that this attention mask describes, or None if variable-length attention cannot."""
        key = id(mask), None if mask is None else version_if_known(mask)  # a hook may edit the mask in place
        if key not in self._sequences:
            self._sequences[key] = mask, packing.sequences(mask, device)
        found = self._sequences[key][1]
        if found is None or found.bounds.device == device:
            return found
        return found._replace(bounds=found.bounds.to(device), longest=found.longest.to(device))

    def table(self, packing: Packing, table: Tensor) -> Tensor:
        """Pack an argument that most layers share, such as RoPE's cos and sin, once for all of them."""
        known, version = self._tables.get(id(table)), version_if_known(table)
        if known is not None and known.version == version:
            return known.packed
        packed = packing.pack(table)
        if not table.requires_grad and len(self._tables) < 8:
            self._tables[id(table)] = _PackedTable(table, version, packed)
        return packed

    def hidden_states(self, packing: Packing, x: Tensor) -> Tensor:
        """x packed. If x is the previous layer's result, untouched and without hooks, that is at hand."""
        last, self.handover = self.handover, None
        if last is not None and last.padded is x and last.node is x.grad_fn and not is_gradient_observed(x):
            if last.version is not None and last.version == version_if_known(x):
                return last.packed
        return packing.pack(x)

    def hand_over(self, padded: Tensor, packed: Tensor) -> None:
        self.handover = _Handover(padded, version_if_known(padded), padded.grad_fn, packed)
