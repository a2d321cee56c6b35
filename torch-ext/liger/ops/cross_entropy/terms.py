"""Turns cross entropy's options into weights for each token's three terms, and the terms into losses.

The op on given logits and the LM head share it. Both call `prepare_tokens`, `statistics`, `gradient` and
`collect`; the middle two also handle a vocabulary that is sharded over ranks.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core import checks, sharding
from ...core.autograd import needs_grad
from ...core.dispatch import backend
from ...core.tensors import wide_dtype
from ...core.torch_private import process_group_named
from ..logits.labels import classify_labels, flat_labels
from ..logits.reference import LogitTransform
from ..logits.sharded import VocabularyShard
from . import vocab_parallel
from .reference import TermOptions, TokenBuffers


class CrossEntropySettings(NamedTuple):
    """The arguments of a cross entropy that are not tensors."""

    ignore_index: int
    reduction: str
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    by_probability: bool = False  # see `TermOptions`
    predict: bool = False  # whether to find each token's argmax
    group: str | None = None  # the name of the process group over which the vocabulary is sharded
    split_vocabulary: int = 0  # the whole vocabulary's size, if it is sharded

    def checked(self) -> CrossEntropySettings:
        """Validates the settings, and returns them as plain Python numbers."""
        checks.one_of("reduction", self.reduction, ("mean", "sum", "none"))
        return CrossEntropySettings(
            checks.integer("ignore_index", self.ignore_index),
            self.reduction,
            checks.number("label_smoothing", self.label_smoothing, 0, 1),
            checks.number("z_loss", self.z_loss, 0),
            checks.number("logit_scale", self.logit_scale),
            None if self.softcap is None else checks.positive("softcap", self.softcap),
            self.by_probability,
            self.predict,
            self.group,
            self.split_vocabulary,
        )

    def options(self, class_weight: Tensor | None) -> TermOptions:
        return TermOptions(class_weight, self.label_smoothing > 0, self.by_probability)

    def vocabulary(self, local: int) -> int:
        """The whole vocabulary's size, given the number of classes on this rank."""
        return local if self.group is None else self.split_vocabulary

    def shard(self) -> VocabularyShard | None:
        if self.group is None:
            return None
        return VocabularyShard.of(process_group_named(self.group), self.split_vocabulary)


class CrossEntropyResult(NamedTuple):
    """The loss, and the per-token by-products that the modules in `nn/` can return."""

    loss: Tensor
    z_losses: Tensor  # the part of each token's loss that is z-loss, before its token weight
    predicted: Tensor | None  # each token's argmax, or -1 if it is ignored

    def shaped(self, leading: torch.Size) -> CrossEntropyResult:
        """With the per-token tensors reshaped to the input's leading dimensions."""
        return CrossEntropyResult(
            self.loss.reshape(leading) if self.loss.dim() else self.loss,
            self.z_losses.reshape(leading),
            None if self.predicted is None else self.predicted.reshape(leading),
        )


def token_arguments(
    name: str,
    x: Tensor,
    vocabulary: int,
    target: Tensor,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    s: CrossEntropySettings,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Checks `target`, `class_weight` and `token_weight` against `x`, which errors call `name`.

    Returns the three flat, and the weights in at least fp32.
    """
    if s.group is not None:
        target, class_weight, token_weight = map(sharding.all_gathered, (target, class_weight, token_weight))
    target, wide = flat_labels("target", target, name, x), wide_dtype(x.dtype)
    if class_weight is not None:
        checks.floating("class_weight", class_weight, (name, x))
        checks.shape("class_weight", class_weight, (s.vocabulary(vocabulary),), "the vocabulary")
        if needs_grad(class_weight):
            raise ValueError("class_weight requires a gradient, expected a constant: detach it")
        class_weight = class_weight.to(wide).contiguous()
    if token_weight is not None:
        checks.floating("token_weight", token_weight, (name, x))
        checks.shape("token_weight", token_weight, x.shape[:-1], "the shape of target")
        token_weight = torch.where(target != s.ignore_index, token_weight.reshape(-1).to(wide), 0)
    return target, class_weight, token_weight


def prepare_tokens(
    target: Tensor, class_weight: Tensor | None, vocabulary: int, dtype: torch.dtype, s: CrossEntropySettings
) -> TokenBuffers:
    """Builds the labels and the terms' weights, and allocates the outputs. Invalid labels get NaN weights."""
    vocabulary = s.vocabulary(vocabulary)
    labels, counted, invalid = classify_labels(target, vocabulary, s.ignore_index)
    ones = counted.to(wide_dtype(dtype))
    nll_weight = ones if class_weight is None else torch.where(counted, class_weight[labels], 0)
    smoothing_weight = z_loss_weight = ones
    if s.reduction == "mean":
        total = nll_weight.sum()
        nll_weight, smoothing_weight, z_loss_weight = nll_weight / total, ones / total, ones / ones.sum()
    smoothing = s.label_smoothing
    weights = torch.stack(
        (nll_weight * (1 - smoothing), smoothing_weight * (smoothing / vocabulary), z_loss_weight * s.z_loss),
        1,
    )
    weights.masked_fill_(invalid[:, None], math.nan)
    labels = torch.where(counted, labels, -1)
    predicted = torch.empty_like(labels) if s.predict else None
    return TokenBuffers(
        labels, weights, torch.empty_like(weights), weights.new_empty((len(labels), 4)), predicted
    )


def collect(tokens: TokenBuffers) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's loss, the z-loss within it, and its argmax, once `statistics` has filled `tokens`."""
    ignored = tokens.labels < 0
    shares = torch.where(ignored[:, None], 0, tokens.terms * tokens.weights)
    predicted = None if tokens.predicted is None else tokens.predicted.masked_fill_(ignored, -1)
    return shares.sum(1), shares[:, 2].clone(memory_format=torch.contiguous_format), predicted


def collected_like(
    target: Tensor, dtype: torch.dtype, s: CrossEntropySettings
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Empty tensors like those that `collect` returns, for the ops' fake implementations."""
    losses, z_losses = (target.new_empty(target.shape, dtype=wide_dtype(dtype)) for _ in range(2))
    return losses, z_losses, target.new_empty(target.shape) if s.predict else None


def statistics(
    logits: Tensor,
    transform: LogitTransform,
    tokens: TokenBuffers,
    class_weight: Tensor | None,
    s: CrossEntropySettings,
) -> Tensor:
    """Fills the outputs in `tokens`. Returns the labels to pass to `gradient`: local ones, if sharded."""
    shard = s.shard()
    if shard is not None:
        return vocab_parallel.statistics(shard, logits, transform, tokens, s.options(class_weight))
    backend("cross_entropy", logits).statistics(logits, transform, tokens, s.options(class_weight))
    return tokens.labels


def gradient(
    logits: Tensor,
    transform: LogitTransform,
    labels: Tensor,
    coefs: Tensor,
    class_weight: Tensor | None,
    s: CrossEntropySettings,
    out: Tensor,
) -> None:
    """Fills `out`, which may be `logits`, with their gradient. It needs no collective, even if sharded."""
    options, shard = s.options(class_weight), s.shard()
    if shard is not None:
        options = vocab_parallel.local_options(shard, options)
    backend("cross_entropy", logits).gradient(logits, transform, labels, coefs, options, out)
