"""The decoder's side: decides whether this call may drop its padding, and notes what came of it."""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...blocks.checkpoint import generators_of
from ...blocks.packing import has_padding_before_tokens
from ...core import activity
from ...core.torch_private import (
    children_of,
    dynamo_callback,
    has_no_values,
    is_compiled,
    is_data_parallel_replica,
    running_ddp,
    without_wrappers,
)
from .. import swaps
from ..transformers_private import has_other_hooks
from . import readers
from .batch import KEYWORD, Batch, Switches
from .rehearsal import Rehearsal

UNPAD, CUDA_GRAPHS = "unpad", "cuda_graphs"
_SWITCHES, _LAYERS_FORWARD = "_liger_unpad", "_liger_layers_forward"
#: By kind of call, the obstacle that its rehearsal met, or None.
_REHEARSED = "_liger_rehearsed"
_REHEARSING = "on several ranks, the first padded call only checks that no padding is needed"
_CACHES = ("cache", "past_key_values", "cache_params")
_READS_PADDING = "its loss has read the hidden states at padded positions"


def _layers_of(decoder: nn.Module) -> list[nn.Module]:
    """Its list of layers is the one whose first item has the most children."""
    lists = [c for c in children_of(decoder).values() if isinstance(c, nn.ModuleList) and len(c)]
    layers = [[without_wrappers(item) for item in items] for items in lists]
    return max(layers, key=lambda items: len(children_of(items[0])), default=[])


@functools.lru_cache(256)
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Empty unless it takes any keyword."""
    found = list(inspect.signature(forward).parameters.values())
    return tuple(p.name for p in found[1:]) if found[-1].kind is found[-1].VAR_KEYWORD else ()


def is_candidate(module: nn.Module) -> bool:
    """A transformers model that embeds tokens and runs a list of layers."""
    takes = inspect.signature(type(module).forward).parameters
    is_model = (
        hasattr(module, "config") and {"attention_mask", "inputs_embeds", "position_ids"} <= takes.keys()
    )
    return is_model and "labels" not in takes and bool(_layers_of(module))


def _why_not_swapped(decoder: nn.Module) -> str | None:
    if not _parameters(type(decoder).forward):
        return "its forward hands no keywords to its layers"
    planned = getattr(decoder, _LAYERS_FORWARD)
    for layer in _layers_of(decoder):
        if getattr(swaps.own_forward(layer), "swap", None) is not planned:
            return f"its {type(layer).__name__} does not run by a plan"
        if is_compiled(layer):
            return "its layers are compiled"
    return None


def swap(
    decoder: nn.Module,
    planned: Callable[..., Any],
    unpad: bool | None,
    cuda_graphs: bool | None,
    trainer: Any,
) -> str | None:
    """Give the decoder our `forward`, or return why not. `planned` is the `forward` of planned layers."""
    vars(decoder)[_LAYERS_FORWARD] = planned
    reason = "its forward has been replaced" if swaps.foreign_forward(decoder) else _why_not_swapped(decoder)
    if reason is None:
        vars(decoder)[_SWITCHES] = Switches(unpad, cuda_graphs, trainer and weakref.ref(trainer))
        swaps.put_forward(decoder, forward)
    return reason


def release_graphs(model: nn.Module) -> None:
    for module in model.modules():
        for graphs in getattr(vars(module).get(_SWITCHES), "graphs", {}).values():
            graphs.release()


def _note(decoder: nn.Module, switches: Switches, padded: str | None, launched: str | None) -> None:
    if switches.unpad is not False:
        activity.note(decoder, UNPAD, padded)
    if switches.cuda_graphs is not False:
        activity.note(decoder, CUDA_GRAPHS, launched)


def _why_not_at_all(decoder: nn.Module, given: dict[str, Any]) -> str | None:
    if given.get("use_cache") or any(given.get(name) is not None for name in _CACHES):
        return "it fills a cache"
    x = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if not isinstance(x, Tensor) or has_no_values(x) or not x.numel():
        return "its input has no values"
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return "the call is inside a CUDA graph's capture"
    return "it runs under nn.DataParallel" if is_data_parallel_replica(decoder) else _why_not_swapped(decoder)


def _why_cache_stays(
    decoder: nn.Module, switches: Switches, given: dict[str, Any], reader: readers.Reader
) -> str | None:
    """A cache that only the config asks for is left out, if the call is for a loss that stays the same."""
    trains = decoder.training and torch.is_grad_enabled()
    if given.get("use_cache") is not None or not getattr(decoder.config, "use_cache", False):
        return None
    if trains and getattr(decoder, "gradient_checkpointing", False):  # transformers leaves it out too
        return None
    if not trains and not isinstance(reader.positions, Tensor):
        return "it fills a cache"
    if (
        switches.trainer is not None
        and not switches.unpad
        and (reason := readers.why_outputs_leave_trainer())
    ):
        return reason
    positions = given.get("position_ids")
    if (
        given.get("attention_mask") is None
        and isinstance(positions, Tensor)
        and (positions.diff() != 1).any()
    ):
        return "it fills a cache, so transformers lets packed sequences see each other: set use_cache=False"
    return None


def _real_tokens(
    decoder: nn.Module, switches: Switches, mask: Any, reader: readers.Reader
) -> Tensor | str | None:
    """On the CPU; None if there is no padding; or why the padding has to stay."""
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        mask = reader.attention_mask
        if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
            return "it was given a custom mask"
    if mask is None:
        return None
    positions = reader.positions
    if isinstance(positions, Tensor) and positions.shape != mask.shape:
        positions = "its labels do not have the shape of its attention mask"
    real, *read = torch.stack(
        [mask != 0, *([] if isinstance(positions, str) else [positions.to(mask.device)])]
    ).cpu()
    if real.all():
        return None
    if switches.unpad is False:
        return "the batch has padding, and unpad is off"
    if isinstance(positions, str) and not (switches.unpad and positions is readers.NO_LABELS):
        return positions
    if not real.any() or (read and (read[0] & ~real).any()):
        return "a label is predicted from a padded position"
    if switches.padding_got_gradient is not True and switches.padding_got_gradient:
        warnings.warn(
            f"liger keeps the padding from now on: {_READS_PADDING}, which were zeros", stacklevel=2
        )
    switches.padding_got_gradient = bool(switches.padding_got_gradient)
    if switches.padding_got_gradient:
        return _READS_PADDING
    if switches.trainer is None or switches.unpad:
        return real
    trainer = switches.trainer()
    models = decoder, reader.model, getattr(trainer, "model", None)
    return (
        readers.why_trainer_reads_padding(trainer, decoder.training)
        or readers.why_hooks_read_padding(models, _layers_of(decoder))
        or real
    )


def _watch_padding(switches: Switches, output: Any, real: Tensor) -> None:
    """Catches a loss that reads more than its labels say. The next call looks at the answer."""
    hidden = output[0]
    if isinstance(hidden, Tensor) and hidden.requires_grad and hidden.shape[:-1] == real.shape:
        padding = (~real).to(hidden.device, non_blocking=True)

        def hook(gradient: Tensor | None) -> None:
            if gradient is not None:
                switches.padding_got_gradient |= (gradient.nan_to_num(0, 0, 0).any(-1) & padding).any()

        hidden.register_hook(hook)


def _ranks_run_in_step() -> bool:
    """Whether the layers may talk to other ranks, as under FSDP, so that one rank must not repeat them."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and not running_ddp()


def _kind_of_call(decoder: nn.Module, given: dict[str, Any], real: Tensor) -> Any:
    """What an obstacle depends on."""
    return (
        decoder.training,
        torch.is_inference_mode_enabled(),
        has_padding_before_tokens(real),
        frozenset(name for name, value in given.items() if name.startswith("output_") and value is True),
        tuple(map(has_other_hooks, decoder.modules())),
    )


def _call(decoder: nn.Module, batch: Batch, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        output = type(decoder).forward(decoder, *args, **kwargs, **{KEYWORD: batch})
    finally:
        batch.handover = None
    if batch.real is not None and not batch.seen.issuperset(_layers_of(decoder)):
        batch.object("it does not hand its keywords to each of its layers")
    return output


def forward(decoder: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a decoder's own `forward`."""
    switches: Switches = getattr(decoder, _SWITCHES)
    if torch.compiler.is_compiling() or dynamo_callback():
        _note(decoder, switches, "it runs under the compiler", "it runs under the compiler")
        return type(decoder).forward(decoder, *args, **kwargs)
    given = {**dict(zip(_parameters(type(decoder).forward), args)), **kwargs}
    real: Any = _why_not_at_all(decoder, given)
    if real is None:
        reader = readers.reader_of_call()
        real = _why_cache_stays(decoder, switches, given, reader) or _real_tokens(
            decoder, switches, given.get("attention_mask"), reader
        )
    if isinstance(real, str):
        _note(decoder, switches, real, real)
        return type(decoder).forward(decoder, *args, **kwargs)

    # Nobody has asked for a cache, and one that the config asks for would need the padding.
    ours = {**kwargs, "use_cache": False} if "use_cache" in kwargs or "use_cache" not in given else kwargs
    shows_layers = bool(
        given.get("output_hidden_states", getattr(decoder.config, "output_hidden_states", False))
    )
    batch = Batch(switches, real, real is not None and switches.obstacle is not None, shows_layers)
    if real is not None and _ranks_run_in_step():
        rehearsed, kind = vars(decoder).setdefault(_REHEARSED, {}), _kind_of_call(decoder, given, real)
        if kind not in rehearsed:
            batch = Rehearsal(switches, real, True, shows_layers)
        elif rehearsed[kind] is not None:
            batch.object(rehearsed[kind])
    generators = generators_of(next(t for t in given.values() if isinstance(t, Tensor)).device) or []
    states = [generator.get_state() for generator in generators]
    output = _call(decoder, batch, args, ours)
    if real is not None:
        switches.obstacle = batch.obstacle
    if isinstance(batch, Rehearsal):
        rehearsed[kind] = batch.obstacle
    if batch.packed and batch.obstacle is not None:  # it came to light too late, which it does only once
        del output
        for generator, state in zip(generators, states):
            generator.set_state(state)
        output = type(decoder).forward(decoder, *args, **ours)
    elif batch.packed and real is not None and isinstance(reader.positions, Tensor):
        _watch_padding(switches, output, real)

    if isinstance(batch, Rehearsal) and batch.obstacle is None:
        padded: str | None = _REHEARSING
        _note(decoder, switches, padded, padded)
    elif batch.obstacle is not None or batch.dry:
        padded = f"a layer needs the padding: {batch.obstacle or 'it did in the call before'}"
        _note(decoder, switches, padded, padded)
    else:
        padded = None if real is not None or batch.skipped_mask else "the batch has no padding"
        _note(decoder, switches, padded, batch.why_launched)
    return output
