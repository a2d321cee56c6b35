"""The `TrainerCallback` that tells our caches where a training run and its optimizer steps begin and end."""

from __future__ import annotations

import functools
import logging
from typing import Any

from torch import nn

from .. import fp8, head, unpad
from . import traversal_cache
from .summary import summary


@functools.cache
def callback_class() -> type:
    """The class is defined on demand, so that importing liger does not import transformers."""
    from transformers import TrainerCallback

    class LigerCallback(TrainerCallback):
        has_logged = False

        def __init__(self, other_models: list[nn.Module]) -> None:
            self.other_models = other_models  # such as the reference model, which has CUDA graphs of its own

        def __reduce__(self) -> tuple[object, ...]:
            """pickle cannot find a local class by its name."""
            return new_callback, ([],), vars(self)

        def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
            traversal_cache.enable(model)

        def on_step_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
            if args.gradient_accumulation_steps > 1:
                fp8.begin_accumulation(model)

        def on_pre_optimizer_step(
            self, args: Any, state: Any, control: Any, model: Any = None, **_: Any
        ) -> None:
            fp8.end_accumulation()
            head.materialize_kept_logits(model)

        def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
            if not self.has_logged and state.is_world_process_zero:
                logging.getLogger("liger").warning(summary(model))  # `info` is hidden by default
            self.has_logged = True

        def on_train_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
            for each in (model, *self.other_models):
                unpad.release_graphs(each)
            traversal_cache.disable(model)
            fp8.end_accumulation()

    return LigerCallback


def new_callback(other_models: list[nn.Module]) -> Any:
    """`other_models` are the trainer's models besides the one that it trains."""
    return callback_class()(other_models)
