"""The kinds of gradient checkpointing that a model can be put under."""

import functools

from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts


def transformers_own(**options):
    return lambda model: model.activation_checkpointing_enable(**options)


def wrapped(model):
    layers = model.get_decoder().layers
    for i, layer in enumerate(layers):
        layers[i] = checkpoint_wrapper(layer)


def keep_gemms(context, op, *args, **kwargs):
    return (
        CheckpointPolicy.MUST_SAVE
        if "mm" in str(op) or "project" in str(op)
        else CheckpointPolicy.PREFER_RECOMPUTE
    )


def with_options(**options):
    return transformers_own(activation_checkpointing_kwargs=options)


KINDS = {
    "stock": transformers_own(),
    "every other layer": transformers_own(every_n_layers=2),
    "reentrant": with_options(use_reentrant=True),
    "selective": with_options(
        use_reentrant=False, context_fn=functools.partial(create_selective_checkpoint_contexts, keep_gemms)
    ),
    "PyTorch's wrapper": wrapped,
}


def gradients(results):
    return dict(enumerate(results.values()))
