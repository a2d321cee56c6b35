"""CUDA graphs of pure functions. They replace `bound` where even bound launches leave the GPU waiting.

A replay copies every input into the graph's memory, the weights too, and copies every result out. So a graph
holds no state and no address of the user's. All layers of a model can replay the same graph, and nothing that
happens between two replays can make it stale. For layers that are bound by CPU overhead, those copies are a
few percent of the GPU's work.
"""

from __future__ import annotations

import gc
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .bound import bound, is_observed
from .torch_private import copy_each, global_settings, non_owning_alias

#: `function(settings, tensors)`, with the rules of `bound`.
PureFunction = Callable[[Any, Sequence[Optional[Tensor]]], Sequence[Optional[Tensor]]]

MAX_GRAPHS = 256
#: A tensor of this many bytes gets a `copy_` of its own. A foreach copy reaches less than half the bandwidth,
#: and from this size on that costs more than one more launch.
_OWN_COPY_BYTES = 6 << 20

#: Counts the calls that were "replayed" or "captured".
outcomes: Counter[str] = Counter()


class _CopyGroup(NamedTuple):
    """Tensors in a graph's memory that one launch copies, and their positions among its inputs or results."""

    positions: list[int]
    tensors: list[Tensor]


def _copy_groups(tensors: dict[int, Tensor]) -> list[_CopyGroup]:
    """Groups tensors, keyed by position, so that each group takes the fast path of a foreach copy."""
    groups: dict[Hashable, _CopyGroup] = {}
    for position, tensor in tensors.items():
        if tensor.numel():
            is_dense = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
            key = position if tensor.nbytes >= _OWN_COPY_BYTES else (tensor.dtype, is_dense)
            group = groups.setdefault(key, _CopyGroup([], []))
            group.positions.append(position)
            group.tensors.append(tensor)
    return list(groups.values())


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    else:
        copy_each(targets, sources)


class _Graph:
    """One captured call. Its static tensors do not own their memory, so all graphs of a pool reuse it.

    That is safe because a replay copies its results out before the next replay starts.
    """

    def __init__(
        self, function: PureFunction, settings: Hashable, tensors: Sequence[Tensor | None], pool: Any
    ) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            inputs = [None if t is None else torch.empty_like(t) for t in tensors]
            results = function(settings, inputs)
        finally:
            self.graph.capture_end()
        input_positions = {id(t): position for position, t in enumerate(inputs) if t is not None}
        self.result_count = len(results)
        #: (result's position, input's position) for results that are inputs, such as saved weights.
        self.passed_through = [
            (i, input_positions[id(t)]) for i, t in enumerate(results) if id(t) in input_positions
        ]
        self.static_results = {
            i: non_owning_alias(t)
            for i, t in enumerate(results)
            if t is not None and id(t) not in input_positions
        }
        self.copies_in = _copy_groups({i: non_owning_alias(t) for i, t in enumerate(inputs) if t is not None})
        self.copies_out = _copy_groups(self.static_results)

    def replay(self, tensors: Sequence[Any]) -> list[Tensor | None]:
        for positions, targets in self.copies_in:
            _copy(targets, [tensors[i] for i in positions])
        self.graph.replay()
        results: list[Any] = [None] * self.result_count
        for i, position in self.passed_through:
            results[i] = tensors[position]
        for i, tensor in self.static_results.items():
            results[i] = torch.empty_like(tensor)
        for positions, sources in self.copies_out:
            _copy([results[i] for i in positions], sources)
        return results


def why_no_graphs(device: torch.device) -> str | None:
    """Why this thread cannot capture or replay a graph on `device` right now, or None if it can."""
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
    """The CUDA graphs of one model on one device. Call it like `bound`.

    They share one memory pool. Its *capacity* is the number of tokens of the batch that was captured first,
    whose blocks the graphs of smaller batches reuse.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.failure: str | None = None  # why a capture failed; none is tried after that
        self._lock = threading.Lock()
        self._capture_stream = torch.cuda.Stream(device)
        self._last_stream = torch.cuda.current_stream(device)
        self._rebuilds = 0
        self._reset(0)

    def _reset(self, capacity: int) -> None:
        """Start again with no graph and a new pool."""
        self._graphs: dict[Hashable, _Graph | None] = {}  # None for a call that has had only its warm-up
        self._token_counts: set[int] = set()
        self._pool = torch.cuda.graph_pool_handle()
        self._capacity, self._passes, self._oversized_passes = capacity, 0, 0

    def release(self, capacity: int = 0) -> None:
        """Drop every graph, and return the pool's memory to the driver."""
        with self._lock:
            had_graphs = any(self._graphs.values())
            self._reset(capacity)
        if had_graphs:
            torch.cuda.empty_cache()

    def begin_pass(self, tokens: int) -> str | None:
        """Call this once for each forward pass of the model. Returns why it must not use graphs, or None.

        A batch above the pool's capacity could not reuse the pool's blocks, and would add its own beside
        them. Such a batch suffers least from CPU overhead, so it runs without graphs. The pool is rebuilt for
        it only once more than a quarter of the passes are too large, and each rebuild makes the next rarer.
        """
        self._passes += 1
        if self.failure is None and tokens > self._capacity:
            self._oversized_passes += 1
            if 4 * self._oversized_passes <= self._passes or self._oversized_passes < self._rebuilds:
                return "the batch is larger than most"
            self._rebuilds += 1
            self.release(tokens)
        if len(self._graphs) >= MAX_GRAPHS and tokens not in self._token_counts:
            return f"its size is new, and {MAX_GRAPHS} graphs are the most that are kept"
        self._token_counts.add(tokens)
        return self.failure

    def __call__(
        self, function: PureFunction, settings: Hashable, tensors: Sequence[Tensor | None]
    ) -> Sequence[Tensor | None]:
        """Returns `function(settings, tensors)` bit for bit. The second such call is captured."""
        if self.failure is not None or torch.is_grad_enabled() or why_no_graphs(self.device) is not None:
            return bound(function, settings, tensors)
        metadata = tuple([None if t is None else (t.shape, t.dtype) for t in tensors])
        key = function, settings, global_settings("cuda"), metadata
        with self._lock, torch.cuda.device(self.device):
            graph = self._graphs.get(key)
            if graph is None and key in self._graphs:
                graph = self._graphs[key] = self._capture(function, settings, tensors)
            if graph is not None:
                # All graphs share their memory, so replays on different streams must not overlap.
                if (stream := torch.cuda.current_stream()) != self._last_stream:
                    stream.wait_stream(self._last_stream)
                    self._last_stream = stream
                outcomes["replayed"] += 1
                return graph.replay(tensors)
            if len(self._graphs) < MAX_GRAPHS:
                # A warm-up compiles and loads the kernels, which a capture may not do. One that fails, as
                # when it runs out of memory, has not reached them all, and does not count.
                results = function(settings, tensors)
                self._graphs[key] = None
                return results
        return bound(function, settings, tensors)

    def _capture(
        self, function: PureFunction, settings: Hashable, tensors: Sequence[Tensor | None]
    ) -> _Graph | None:
        gc_was_enabled = gc.isenabled()
        gc.disable()  # collecting another CUDA graph during a capture would invalidate the capture
        try:
            with torch.cuda.stream(self._capture_stream):
                # cuBLAS keeps a workspace for each stream and thread. Allocate it now, outside the pool.
                small = torch.zeros(16, 16, dtype=torch.float16, device=self.device)
                F.linear(small @ small, small, small[0])
                graph = _Graph(function, settings, tensors, self._pool)
        except RuntimeError as error:  # usually out of memory
            self.failure = f"a capture failed: {str(error).splitlines()[0]}"
            self._reset(0)
            return None
        finally:
            if gc_was_enabled:
                gc.enable()
        outcomes["captured"] += 1
        return graph
