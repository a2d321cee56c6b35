"""Methods that `apply` overrides on one trainer and its accelerator.

Each is an instance of a class and not a closure, so that the trainer can still be pickled and copied.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...core import accumulation
from ...core.modules import is_defined_in


class _FloatingPointOps:
    """Replaces `Trainer.floating_point_ops`, which counts the model's parameters anew for each batch."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.counted_for: Any = None  # the `TrainerState` of the run in which `per_token` was counted
        self.per_token = 0

    def __call__(self, inputs: Any) -> int:
        trainer = self.trainer
        input_name = getattr(trainer.model, "main_input_name", "input_ids")
        tokens = inputs.get(input_name) if isinstance(inputs, Mapping) else None
        if not isinstance(tokens, torch.Tensor) or not tokens.numel():
            return type(trainer).floating_point_ops(trainer, inputs)
        if self.counted_for is not trainer.state:
            self.counted_for = trainer.state
            self.per_token = type(trainer).floating_point_ops(trainer, inputs) // tokens.numel()
        return self.per_token * tokens.numel()


class _Backward:
    """Replaces `Accelerator.backward`. In a single process, dW's GEMM may add straight into `.grad`."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator

    def __call__(self, loss: Tensor, **options: Any) -> Any:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        plain = self.accelerator.distributed_type == "NO" and not distributed and not options
        with accumulation.in_place() if plain else contextlib.nullcontext():
            return type(self.accelerator).backward(self.accelerator, loss, **options)


class _CallModelInit:
    """Replaces `Trainer.call_model_init`, with which `train` builds a new model, to patch that model too."""

    def __init__(self, trainer: Any, apply_to_new_model: Callable[[nn.Module], object]) -> None:
        self.trainer, self.apply_to_new_model = trainer, apply_to_new_model

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = type(self.trainer).call_model_init(self.trainer, *args, **kwargs)
        self.apply_to_new_model(model)
        return model


def install(trainer: Any, apply_to_new_model: Callable[[nn.Module], object]) -> None:
    """A `floating_point_ops` or a `backward` that the user has overridden stays as it is."""
    count = getattr(trainer.floating_point_ops, "__func__", None)
    if is_defined_in(count, "transformers.trainer", "floating_point_ops"):
        trainer.floating_point_ops = _FloatingPointOps(trainer)
    if "backward" not in vars(trainer.accelerator):
        trainer.accelerator.backward = _Backward(trainer.accelerator)
    if trainer.model_init is not None:
        trainer.call_model_init = _CallModelInit(trainer, apply_to_new_model)


def remove(trainer: Any) -> None:
    vars(trainer).pop("call_model_init", None)
    if isinstance(trainer.floating_point_ops, _FloatingPointOps):
        del trainer.floating_point_ops
    if isinstance(trainer.accelerator.backward, _Backward):
        del trainer.accelerator.backward
