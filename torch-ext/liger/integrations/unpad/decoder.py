"""The decoder's `forward` under `unpad` and `cuda_graphs`.

It hands the layers a `Batch`, and deals with an obstacle: a layer or a child that needs the padding. Layers
find that out as they run, perhaps after earlier ones have dropped the padding. There are two remedies.

- A rerun. The decoder discards the result, restores the RNG state and runs again on the padded batch. Later
  calls are *dry* until the obstacle is gone: no layer packs, so no rerun is needed. A model without obstacles
  pays nothing for this, so it is the default.
- A rehearsal, where layers run collectives, as under FSDP. One rank's rerun would deadlock there, so the
  first padded call of each kind looks for obstacles without dropping anything. So does the first one
  after a change to the decoder's modules, code or settings. A change during a call is an error there.
  See `rehearsal.py`.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...blocks.checkpoint import generators_of
from ...blocks.packing import has_padding_before_tokens
from ...core import activity
from ...core.torch_private import children_of, dynamo_callback, is_compiled, running_ddp, without_wrappers
from .. import swaps
from ..transformers_private import has_other_hooks
from . import eligibility
from .batch import KEYWORD, Batch, DecoderState
from .loss_positions import find_loss_reads
from .rehearsal import Outcome, Rehearsal

UNPAD, CUDA_GRAPHS = "unpad", "cuda_graphs"
#: A decoder's attributes: its `DecoderState`, and the `forward` that marks a layer as planned.
_STATE, _LAYERS_FORWARD = "_liger_unpad", "_liger_layers_forward"
_REHEARSING = "on several ranks, the first padded call only checks that no padding is needed"


def _layers_of(decoder: nn.Module) -> list[nn.Module]:
    """The decoder's layers. Of several `ModuleList`s, that is the one whose first item has most children."""
    lists = [c for c in children_of(decoder).values() if isinstance(c, nn.ModuleList) and len(c)]
    layers = [[without_wrappers(item) for item in items] for items in lists]
    return max(layers, key=lambda items: len(children_of(items[0])), default=[])


@functools.lru_cache(256)
def _parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters after `self`. Empty without `**kwargs`, through which the `Batch` has to travel."""
    found = list(inspect.signature(forward).parameters.values())
    return tuple(p.name for p in found[1:]) if found[-1].kind is found[-1].VAR_KEYWORD else ()


def is_candidate(module: nn.Module) -> bool:
    """Whether this is a transformers model without a head, which embeds tokens and runs a list of layers."""
    takes = inspect.signature(type(module).forward).parameters
    is_model = (
        hasattr(module, "config") and {"attention_mask", "inputs_embeds", "position_ids"} <= takes.keys()
    )
    return is_model and "labels" not in takes and bool(_layers_of(module))


def _why_layers_cannot_pack(decoder: nn.Module, layers: list[nn.Module]) -> str | None:
    if not _parameter_names(type(decoder).forward):
        return "its forward hands no keywords to its layers"
    planned_forward = getattr(decoder, _LAYERS_FORWARD)
    for layer in layers:
        if swaps.installed_swap(layer) is not planned_forward:
            return f"its {type(layer).__name__} does not run by a plan"
        if is_compiled(layer):
            return "its layers are compiled"
    return None


def swap(
    decoder: nn.Module,
    planned_forward: Callable[..., Any],
    unpad: bool | None,
    cuda_graphs: bool | None,
    trainer: Any,
) -> str | None:
    """Give the decoder our `forward`, or return why not.

    The `forward` of planned layers is passed in because its module imports this package.
    """
    vars(decoder)[_LAYERS_FORWARD] = planned_forward
    if swaps.has_foreign_forward(decoder):
        return "its forward has been replaced"
    if reason := _why_layers_cannot_pack(decoder, _layers_of(decoder)):
        return reason
    vars(decoder)[_STATE] = DecoderState(unpad, cuda_graphs, trainer and weakref.ref(trainer))
    swaps.put_forward(decoder, forward)
    return None


def release_graphs(model: nn.Module) -> None:
    """Free the CUDA graphs of the model's decoders."""
    for module in model.modules():
        for graphs in getattr(vars(module).get(_STATE), "graphs", {}).values():
            graphs.release()


def _note(decoder: nn.Module, state: DecoderState, why_padded: str | None, why_no_replay: str | None) -> None:
    """Tell the report why this call kept its padding, and why it used no graphs."""
    if state.unpad is not False:
        activity.note(decoder, UNPAD, why_padded)
    if state.cuda_graphs is not False:
        activity.note(decoder, CUDA_GRAPHS, why_no_replay)


def _note_outcome(decoder: nn.Module, batch: Batch) -> None:
    why_padded: str | None
    if isinstance(batch, Rehearsal) and batch.obstacle is None:
        why_padded = _REHEARSING
    elif batch.obstacle is not None or batch.dry:
        why_padded = f"a layer needs the padding: {batch.obstacle or 'it did in the call before'}"
    else:
        why_padded = None if batch.real is not None or batch.skipped_mask else "the batch has no padding"
        return _note(decoder, batch.state, why_padded, batch.why_no_replay)
    _note(decoder, batch.state, why_padded, why_padded)


def _ranks_run_in_step() -> bool:
    """Whether the layers may run collectives, as under FSDP. Under DDP alone, their forward runs none."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and not running_ddp()


def _kind_of_call(decoder: nn.Module, arguments: dict[str, Any], real: Tensor) -> Hashable:
    """The properties of a call on which an obstacle can depend. Each kind gets its own rehearsal."""
    return (
        decoder.training,
        torch.is_inference_mode_enabled(),
        has_padding_before_tokens(real),
        frozenset(name for name, value in arguments.items() if name.startswith("output_") and value is True),
        tuple(map(has_other_hooks, decoder.modules())),
    )


def _new_batch(
    decoder: nn.Module, state: DecoderState, arguments: dict[str, Any], real: Tensor | None
) -> Batch:
    """The `Batch` for this call: a normal one, a dry one after an obstacle, or a rehearsal."""
    returns_hidden_states = bool(
        arguments.get("output_hidden_states", getattr(decoder.config, "output_hidden_states", False))
    )
    batch = Batch(state, real, real is not None and state.obstacle is not None, returns_hidden_states)
    if real is not None and _ranks_run_in_step():
        kind = _kind_of_call(decoder, arguments, real)
        outcome = state.rehearsed.get(kind)
        if outcome is None or not outcome.holds(decoder):
            return Rehearsal(state, real, returns_hidden_states, kind)
        if outcome.obstacle is not None:
            batch.add_obstacle(outcome.obstacle)
    return batch


def _run_with_batch(
    decoder: nn.Module, layers: list[nn.Module], batch: Batch, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run the decoder's own `forward`, and remember any obstacle for later calls."""
    try:
        output = type(decoder).forward(decoder, *args, **kwargs, **{KEYWORD: batch})
    finally:
        batch.handover = None
    if batch.real is not None:
        if not batch.seen.issuperset(layers):
            batch.add_obstacle("it does not hand its keywords to each of its layers")
        batch.state.obstacle = batch.obstacle
    if isinstance(batch, Rehearsal):
        batch.state.rehearsed[batch.kind_of_call] = Outcome(decoder, batch.obstacle)
    return output


def forward(decoder: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Replaces a decoder's own `forward`."""
    state: DecoderState = getattr(decoder, _STATE)
    stock = type(decoder).forward
    if torch.compiler.is_compiling() or dynamo_callback():
        _note(decoder, state, "it runs under the compiler", "it runs under the compiler")
        return stock(decoder, *args, **kwargs)

    arguments = {**dict(zip(_parameter_names(stock), args)), **kwargs}
    real: Tensor | str | None = eligibility.why_call_is_ineligible(decoder, arguments)
    if real is None:
        layers = _layers_of(decoder)
        real = _why_layers_cannot_pack(decoder, layers)
    if real is None:
        loss = find_loss_reads()
        real = eligibility.real_tokens(decoder, layers, state, arguments, loss)
    if isinstance(real, str):
        _note(decoder, state, real, real)
        return stock(decoder, *args, **kwargs)

    # The caller has not asked for a cache, and the one that the config asks for would need the padding.
    if "use_cache" in kwargs or "use_cache" not in arguments:
        kwargs = {**kwargs, "use_cache": False}
    batch = _new_batch(decoder, state, arguments, real)
    generators = generators_of(next(t for t in arguments.values() if isinstance(t, Tensor)).device) or []
    rng_states = [generator.get_state() for generator in generators]
    output = _run_with_batch(decoder, layers, batch, args, kwargs)
    if batch.packed and batch.obstacle is not None:  # the rerun
        if _ranks_run_in_step():
            raise RuntimeError(
                f"liger has dropped the padding, and a layer that changed during the call needs it: "
                f"{batch.obstacle}. On sharded ranks the call cannot be repeated. "
                "Change layers between calls, or pass unpad=False to liger.apply."
            )
        del output
        for generator, rng_state in zip(generators, rng_states):
            generator.set_state(rng_state)
        output = stock(decoder, *args, **kwargs)
    elif batch.packed and real is not None and isinstance(loss.positions, Tensor):
        eligibility.watch_padding_gradient(state, output, real)
    _note_outcome(decoder, batch)
    return output
