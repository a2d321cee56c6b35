"""CUDA graphs of pure functions, which take the place of `bound` where the CPU cannot keep up.

A replay copies every tensor in, the weights too, and every result out. So a graph holds no state and no
address of the user's: all layers of a model replay the same one, and it is right whatever happens between two
replays. For the layers that the CPU holds back, those copies are a few percent of the device's work.
"""

from __future__ import annotations

import gc
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .bound import bound, is_observed
from .tensors import Maybe
from .torch_private import borrowed, copy_each, global_settings

Function = Callable[[Any, Sequence[Maybe]], Sequence[Maybe]]

MOST_GRAPHS = 256
#: A joint copy reaches less than half the bandwidth, which from this many bytes costs more than a launch.
_COPIED_ALONE = 6 << 20

#: Calls that were "replayed" or "captured".
outcomes: Counter[str] = Counter()


class _Copies(NamedTuple):
    """Tensors in a graph's memory that one launch can copy, and their places among the inputs or results."""

    positions: list[int]
    tensors: list[Tensor]


def _grouped(tensors: dict[int, Tensor]) -> list[_Copies]:
    groups: dict[Any, _Copies] = {}
    for position, tensor in tensors.items():
        if tensor.numel():
            is_dense = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
            key = position if tensor.nbytes >= _COPIED_ALONE else (tensor.dtype, is_dense)
            group = groups.setdefault(key, _Copies([], []))
            group.positions.append(position)
            group.tensors.append(tensor)
    return list(groups.values())


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    else:
        copy_each(targets, sources)


class _Graph:
    """Its tensors are only borrowed from the pool, so every other graph there reuses their memory."""

    def __init__(self, function: Function, settings: Any, tensors: Sequence[Maybe], pool: Any) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            inputs = [None if t is None else torch.empty_like(t) for t in tensors]
            results = function(settings, inputs)
        finally:
            self.graph.capture_end()
        given = {id(t): position for position, t in enumerate(inputs) if t is not None}
        self.count = len(results)
        #: The results that are arguments, as the weights are that forward saves.
        self.handed_back = [(i, given[id(t)]) for i, t in enumerate(results) if id(t) in given]
        self.made = {i: borrowed(t) for i, t in enumerate(results) if t is not None and id(t) not in given}
        self.copies_in = _grouped({i: borrowed(t) for i, t in enumerate(inputs) if t is not None})
        self.copies_out = _grouped(self.made)

    def replay(self, tensors: Sequence[Any]) -> list[Any]:
        for positions, targets in self.copies_in:
            _copy(targets, [tensors[i] for i in positions])
        self.graph.replay()
        results: list[Any] = [None] * self.count
        for i, position in self.handed_back:
            results[i] = tensors[position]
        for i, tensor in self.made.items():
            results[i] = torch.empty_like(tensor)
        for positions, sources in self.copies_out:
            _copy([results[i] for i in positions], sources)
        return results


def why_no_graphs(device: torch.device) -> str | None:
    """In the modes that this thread is in."""
    if device.type != "cuda":
        return "they need a CUDA device"
    if torch.cuda.is_current_stream_capturing():
        return "the call is inside another capture"
    if torch.is_inference_mode_enabled():
        return "the call is in inference mode"
    if is_observed() or torch.is_anomaly_enabled():
        return "a mode or the compiler watches each op"
    return None


class Graphs:
    """Those of one model on one device. They share a memory pool, which the largest batch has laid out."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.failure: str | None = None
        self._lock = threading.Lock()
        self._capture_stream = torch.cuda.Stream(device)
        self._last_stream = torch.cuda.current_stream(device)
        self._rebuilds = 0
        self._start(0)

    def _start(self, capacity: int) -> None:
        self._graphs: dict[Any, _Graph | None] = {}  # None for a call that has been launched once
        self._token_counts: set[int] = set()
        self._pool = torch.cuda.graph_pool_handle()
        self._capacity, self._passes, self._too_large = capacity, 0, 0

    def release(self, capacity: int = 0) -> None:
        """Drop every graph, and give their memory back."""
        with self._lock:
            held = any(self._graphs.values())
            self._start(capacity)
        if held:
            torch.cuda.empty_cache()

    def refusal(self, tokens: int) -> str | None:
        """Call once for each pass of the model. Returns why it has to be launched.

        A batch that is larger than the pool was laid out for would add its own memory beside that. It is the
        least bound by the CPU, so the pool is laid out anew only if such batches are common.
        """
        self._passes += 1
        if self.failure is None and tokens > self._capacity:
            self._too_large += 1
            if 4 * self._too_large <= self._passes or self._too_large < self._rebuilds:
                return "the batch is larger than most"
            self._rebuilds += 1
            self.release(tokens)
        if len(self._graphs) >= MOST_GRAPHS and tokens not in self._token_counts:
            return f"its size is new, and {MOST_GRAPHS} graphs are the most that are kept"
        self._token_counts.add(tokens)
        return self.failure

    def __call__(self, function: Function, settings: Any, tensors: Sequence[Maybe]) -> Any:
        """`bound(function, settings, tensors)`, bit for bit."""
        if self.failure is not None or torch.is_grad_enabled() or why_no_graphs(self.device) is not None:
            return bound(function, settings, tensors)
        facts = tuple([None if t is None else (t.shape, t.dtype) for t in tensors])
        key = function, settings, global_settings("cuda"), facts
        with self._lock, torch.cuda.device(self.device):
            graph = self._graphs.get(key)
            if graph is None and key in self._graphs:
                graph = self._graphs[key] = self._capture(function, settings, tensors)
            if graph is not None:
                if (stream := torch.cuda.current_stream()) != self._last_stream:  # they share the pool
                    stream.wait_stream(self._last_stream)
                    self._last_stream = stream
                outcomes["replayed"] += 1
                return graph.replay(tensors)
            if len(self._graphs) < MOST_GRAPHS:
                self._graphs[key] = None  # this call compiles and loads its kernels, which a capture may not
                return function(settings, tensors)
        return bound(function, settings, tensors)

    def _capture(self, function: Function, settings: Any, tensors: Sequence[Maybe]) -> _Graph | None:
        collects = gc.isenabled()
        gc.disable()  # the destructor of someone's graph would spoil the capture
        try:
            with torch.cuda.stream(self._capture_stream):
                # cuBLAS keeps a workspace for each stream and thread, which must not come from the pool.
                small = torch.zeros(16, 16, dtype=torch.float16, device=self.device)
                F.linear(small @ small, small, small[0])
                graph = _Graph(function, settings, tensors, self._pool)
        except RuntimeError as error:  # above all a lack of memory
            self.failure = f"a capture failed: {str(error).splitlines()[0]}"
            self._start(0)
            return None
        finally:
            if collects:
                gc.enable()
        outcomes["captured"] += 1
        return graph
