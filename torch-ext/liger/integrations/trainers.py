"""What `apply` does for a trainer besides applying itself to the models."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..core import accumulation
from ..core.modules import is_defined_in
from . import fp8, head, trl, unpad, walks
from .report import Report, report

#: Where transformers' and TRL's trainers keep models, alone or in a list or a dictionary.
_MODELS = ("model", "ref_model", "teacher_model", "teacher_models", "reward_funcs")
_SUMMARY = {
    "fusions": "planned layers",
    "fused_linear_cross_entropy": "the fused head",
    "experts": "experts",
    "unpad": "no padding",
    "cuda_graphs": "CUDA graphs",
    "fp8": "FP8",
}
#: Reasons that leave nothing to gain.
_HARMLESS = (
    "switched off",
    "no padding",
    "gain nothing",
    "need a CUDA device",
    "not called in the last step",
)


def is_trainer(value: Any) -> bool:
    loaded = sys.modules.get("transformers.trainer")
    return loaded is not None and isinstance(value, loaded.Trainer)


def models_of(trainer: Any) -> list[nn.Module]:
    """The one that is trained comes first."""
    found: list[Any] = []
    for held in (vars(trainer).get(name) for name in _MODELS):
        found += held.values() if isinstance(held, Mapping) else held if isinstance(held, list) else [held]
    return list(dict.fromkeys(model for model in found if isinstance(model, nn.Module)))


def summary(model: nn.Module, ran: Report) -> str:
    """A few lines: what runs, and what would make it faster."""
    counts = Counter(entry.op for entry in ran.swapped)
    running = [
        f"{counts[op]} {text}" if op == "fusions" else text for op, text in _SUMMARY.items() if counts[op]
    ]
    lines = [f"liger on {ran.backend}: {', '.join(running) or 'single ops'}"]
    for op, reason in dict.fromkeys((e.op, e.reason or "") for e in ran.left if e.op in _SUMMARY):
        if not any(words in reason for words in _HARMLESS):
            lines.append(f"  left ({op}): {reason}")
    checkpoints = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    on_gpu = any(p.is_cuda for p in model.parameters())
    if on_gpu and checkpoints and not any(entry.op == "activation_bytes" for entry in ran.swapped + ran.left):
        lines.append(
            '  faster: liger.apply(trainer, activation_bytes="auto") recomputes only what does not fit'
        )
    if on_gpu and any(
        p.dtype == torch.float32 and p.dim() == 2 and not p.requires_grad for p in model.parameters()
    ):
        lines.append("  faster: load the frozen weights in bfloat16")
    return "\n".join([*lines[:8], "  liger.report(trainer) has the details"])


@functools.cache
def _callback_class() -> Any:
    from transformers import TrainerCallback

    class LigerCallback(TrainerCallback):
        has_logged = False

        def __init__(self, others: list[nn.Module]) -> None:
            self.others = others  # such as the reference model, which has graphs of its own

        def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
            walks.remember(model)

        def on_step_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
            if args.gradient_accumulation_steps > 1:
                fp8.begin_accumulation(model)

        def on_pre_optimizer_step(
            self, args: Any, state: Any, control: Any, model: Any = None, **_: Any
        ) -> None:
            fp8.end_accumulation()
            head.compute_kept_logits(model)

        def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
            if not self.has_logged and state.is_world_process_zero:
                logging.getLogger("liger").warning(summary(model, report(model)))  # shown by default
            self.has_logged = True

        def on_train_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
            for each in (model, *self.others):
                unpad.release_graphs(each)
            walks.forget(model)
            fp8.end_accumulation()

    return LigerCallback


class _OperationCount:
    """Stands in for `Trainer.floating_point_ops`, which counts the parameters anew for each batch."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.state, self.per_element = trainer, None, 0

    def __call__(self, inputs: Any) -> int:
        trainer = self.trainer
        x = (
            inputs.get(getattr(trainer.model, "main_input_name", "input_ids"))
            if isinstance(inputs, Mapping)
            else None
        )
        if not isinstance(x, torch.Tensor) or not x.numel():
            return type(trainer).floating_point_ops(trainer, inputs)
        if self.state is not trainer.state:  # each run has its own
            self.state = trainer.state
            self.per_element = type(trainer).floating_point_ops(trainer, inputs) // x.numel()
        return self.per_element * x.numel()


class _Backward:
    """Stands in for `Accelerator.backward`, so that dW may be added straight into `.grad`."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator

    def __call__(self, loss: Any, **options: Any) -> Any:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        plain = self.accelerator.distributed_type == "NO" and not distributed and not options
        with accumulation.in_place() if plain else contextlib.nullcontext():
            return type(self.accelerator).backward(self.accelerator, loss, **options)


def serve_head(trainer: Any) -> str | None:
    """Put our head under a trainer of TRL's. Returns why its models' heads stay unfused, if so."""
    if not any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__):
        return None
    try:
        trl.serve(trainer)
    except RuntimeError:
        # Such a TRL reads the logits in each step, for its loss or its metrics, unless this is set.
        if getattr(trainer.args, "use_liger_kernel", False):
            return None
        reason = f"TRL {sys.modules['trl'].__version__} has no fused head that ours can replace"
        if any(head.is_candidate(module) for module in trainer.model.modules()):
            warnings.warn(f"liger leaves the head to TRL: {reason}", stacklevel=3)
        return reason
    return None


def serve(trainer: Any, apply_to_new_model: Callable[[nn.Module], Any]) -> None:
    """Call before the models are applied to."""
    trainer.add_callback(_callback_class()(models_of(trainer)[1:]))
    counts = trainer.floating_point_ops
    if is_defined_in(getattr(counts, "__func__", None), "transformers.trainer", "floating_point_ops"):
        trainer.floating_point_ops = _OperationCount(trainer)
    if "backward" not in vars(trainer.accelerator):
        trainer.accelerator.backward = _Backward(trainer.accelerator)
    if trainer.model_init is not None:  # `train` builds the model anew

        def call_model_init(*args: Any, **kwargs: Any) -> nn.Module:
            apply_to_new_model(model := type(trainer).call_model_init(trainer, *args, **kwargs))
            return model

        trainer.call_model_init = call_model_init


def is_served(trainer: Any) -> bool:
    return any(isinstance(callback, _callback_class()) for callback in trainer.callback_handler.callbacks)


def release(trainer: Any) -> None:
    if trainer.pop_callback(_callback_class()) is not None:
        trl.release(trainer)
        head.serve_trainers_loss(trainer, False)
        vars(trainer).pop("call_model_init", None)
        if isinstance(trainer.floating_point_ops, _OperationCount):
            del trainer.floating_point_ops
        if isinstance(trainer.accelerator.backward, _Backward):
            del trainer.accelerator.backward
