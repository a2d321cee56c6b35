"""Decides, before a decoder runs, whether this call may drop its padding and which tokens are real.

With the padding dropped, the hidden states at padded positions come back as zeros. That is right only if
nothing reads them: no KV cache, no loss term, and no code of the user's.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ...core.torch_private import is_data_parallel_replica, is_meta_or_fake
from . import readers
from .batch import DecoderState
from .loss_positions import NO_LABELS, LossReads

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_FILLS_CACHE = "it fills a cache"
_READS_PADDING = "its loss has read the hidden states at padded positions"


def why_call_is_ineligible(decoder: nn.Module, arguments: dict[str, Any]) -> str | None:
    """The cheap checks, which need neither the call stack nor a host sync."""
    if arguments.get("use_cache") or any(arguments.get(name) is not None for name in _CACHE_ARGUMENTS):
        return _FILLS_CACHE
    x = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
    if not isinstance(x, Tensor) or is_meta_or_fake(x) or not x.numel():
        return "its input has no values"
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return "the call is inside a CUDA graph's capture"
    return "it runs under nn.DataParallel" if is_data_parallel_replica(decoder) else None


def _is_training_pass(decoder: nn.Module) -> bool:
    return decoder.training and torch.is_grad_enabled()


def _would_fill_default_cache(decoder: nn.Module, arguments: dict[str, Any]) -> bool:
    """Whether the stock decoder would fill a KV cache that only its config asks for, and not the caller."""
    if arguments.get("use_cache") is not None or not getattr(decoder.config, "use_cache", False):
        return False
    # Under gradient checkpointing, transformers leaves the cache out by itself.
    return not (_is_training_pass(decoder) and getattr(decoder, "gradient_checkpointing", False))


def _why_default_cache_is_needed(
    decoder: nn.Module, state: DecoderState, arguments: dict[str, Any], loss: LossReads
) -> str | None:
    """We leave that cache out if the call is made for a loss, and the loss is the same without it."""
    if not _is_training_pass(decoder) and not isinstance(loss.positions, Tensor):
        return _FILLS_CACHE
    if state.is_cautious and (reason := readers.why_outputs_leave_trainer()):
        return reason
    positions = arguments.get("position_ids")
    if (
        arguments.get("attention_mask") is None
        and isinstance(positions, Tensor)
        and (positions.diff() != 1).any()
    ):
        return "it fills a cache, so transformers lets packed sequences see each other: set use_cache=False"
    return None


def _real_tokens_by_loss(state: DecoderState, mask: object, loss: LossReads) -> Tensor | str | None:
    """As `real_tokens`, as far as the attention mask and the loss decide it."""
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        mask = loss.attention_mask
        if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
            return "it was given a custom mask"
    if mask is None:
        return None
    positions = loss.positions
    if isinstance(positions, Tensor) and positions.shape != mask.shape:
        positions = "its labels do not have the shape of its attention mask"
    # One copy, and so one host sync, brings both the mask and the loss's positions to the CPU.
    real, *read = torch.stack(
        [mask != 0, *([] if isinstance(positions, str) else [positions.to(mask.device)])]
    ).cpu()
    if real.all():
        return None
    if state.unpad is False:
        return "the batch has padding, and unpad is off"
    # With unpad=True, the user vouches for a loss that is computed outside the model.
    if isinstance(positions, str) and not (state.unpad and positions is NO_LABELS):
        return positions
    if not real.any() or (read and (read[0] & ~real).any()):
        return "a label is predicted from a padded position"
    if state.padding_got_gradient is not True and state.padding_got_gradient:
        warnings.warn(
            f"liger keeps the padding from now on: {_READS_PADDING}, which were zeros", stacklevel=2
        )
    state.padding_got_gradient = bool(state.padding_got_gradient)
    return _READS_PADDING if state.padding_got_gradient else real


def real_tokens(
    decoder: nn.Module,
    layers: list[nn.Module],
    state: DecoderState,
    arguments: dict[str, Any],
    loss: LossReads,
) -> Tensor | str | None:
    """A (batch, length) bool mask of the real tokens, on the CPU; or None if the batch has no padding.

    A string is the reason why the decoder has to run as it is.
    """
    drops_cache = _would_fill_default_cache(decoder, arguments)
    if drops_cache and (reason := _why_default_cache_is_needed(decoder, state, arguments, loss)):
        return reason
    real = _real_tokens_by_loss(state, arguments.get("attention_mask"), loss)
    if not isinstance(real, Tensor) or not state.is_cautious:
        return real
    trainer = state.trainer and state.trainer()
    return (
        readers.why_trainer_reads_padding(trainer, decoder.training)
        # For the cache, the call stack has been searched already.
        or (None if drops_cache else readers.why_outputs_leave_trainer())
        or readers.why_hooks_read_padding((decoder, loss.model, getattr(trainer, "model", None)), layers)
        or real
    )


def watch_padding_gradient(state: DecoderState, output: Any, real: Tensor) -> None:
    """Detect a loss that reads more positions than its labels say, by a gradient at a padded position.

    The next padded call reads the result, warns, and keeps the padding from then on.
    """
    hidden = output[0]
    if isinstance(hidden, Tensor) and hidden.requires_grad and hidden.shape[:-1] == real.shape:
        padding = (~real).to(hidden.device, non_blocking=True)

        def hook(gradient: Tensor | None) -> None:
            if gradient is not None:
                state.padding_got_gradient |= (gradient.nan_to_num(0, 0, 0).any(-1) & padding).any()

        hidden.register_hook(hook)
