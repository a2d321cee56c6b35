"""Cross entropy's options as weights for each token's terms, on logits and in the fused head alike."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core import checks, sharding
from ...core.autograd import needs_grad
from ...core.dispatch import backend
from ...core.tensors import wide_dtype
from ..logits.labels import classify_labels, flat_labels
from ..logits.reference import LogitTransform
from .reference import Options, Tokens
from .vocab_parallel import Part


class CrossEntropySettings(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    by_probability: bool = False
    predict: bool = False
    group: str | None = None  # the process group over which the vocabulary is split
    split_vocabulary: int = 0  # its size over all those ranks

    def checked(self) -> CrossEntropySettings:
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

    def options(self, class_weight: Tensor | None) -> Options:
        return Options(class_weight, self.label_smoothing > 0, self.by_probability)

    def vocabulary(self, local: int) -> int:
        return local if self.group is None else self.split_vocabulary

    def part(self) -> Part | None:
        return None if self.group is None else Part.of(self.group, self.split_vocabulary)


class Result(NamedTuple):
    loss: Tensor
    z_losses: Tensor  # each token's share of the loss that is z-loss, before its token weight
    predicted: Tensor | None  # each token's arg max, or -1 if it is ignored

    def shaped(self, leading: torch.Size) -> Result:
        return Result(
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
    """`target` and the two weights for the tokens of `x`: checked, flat, and the weights in fp32."""
    if s.group is not None:
        target, class_weight, token_weight = map(sharding.in_full, (target, class_weight, token_weight))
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
) -> Tokens:
    """The labels as the kernels take them, each token's weights for its terms, and room for the rest."""
    vocabulary = s.vocabulary(vocabulary)
    labels, counted, stray = classify_labels(target, vocabulary, s.ignore_index)
    ones = counted.to(wide_dtype(dtype))
    nll = ones if class_weight is None else torch.where(counted, class_weight[labels], 0)
    flat = square = ones
    if s.reduction == "mean":
        total = nll.sum()
        nll, flat, square = nll / total, ones / total, ones / ones.sum()
    smoothing = s.label_smoothing
    weights = torch.stack((nll * (1 - smoothing), flat * (smoothing / vocabulary), square * s.z_loss), 1)
    weights.masked_fill_(stray[:, None], math.nan)
    labels = torch.where(counted, labels, -1)
    predicted = torch.empty_like(labels) if s.predict else None
    return Tokens(labels, weights, torch.empty_like(weights), weights.new_empty((len(labels), 4)), predicted)


def collect(tokens: Tokens) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's loss, the z-loss within it, and its arg max, once the kernels have run."""
    ignored = tokens.labels < 0
    shares = torch.where(ignored[:, None], 0, tokens.terms * tokens.weights)
    predicted = None if tokens.predicted is None else tokens.predicted.masked_fill_(ignored, -1)
    return shares.sum(1), shares[:, 2].clone(memory_format=torch.contiguous_format), predicted


def collected_like(
    target: Tensor, dtype: torch.dtype, s: CrossEntropySettings
) -> tuple[Tensor, Tensor, Tensor | None]:
    """What the compiler is told that `collect` returns."""
    losses, z_losses = (target.new_empty(target.shape, dtype=wide_dtype(dtype)) for _ in range(2))
    return losses, z_losses, target.new_empty(target.shape) if s.predict else None


def statistics(
    logits: Tensor,
    transform: LogitTransform,
    tokens: Tokens,
    class_weight: Tensor | None,
    s: CrossEntropySettings,
) -> Tensor:
    """Fill the outputs in `tokens`. Returns the labels for `gradient`."""
    kernels, part = backend("cross_entropy", logits), s.part()
    if part is not None:
        return part.statistics(kernels, logits, transform, tokens, s.options(class_weight))
    kernels.statistics(logits, transform, tokens, s.options(class_weight))
    return tokens.labels


def gradient(
    logits: Tensor,
    transform: LogitTransform,
    labels: Tensor,
    slopes: Tensor,
    class_weight: Tensor | None,
    s: CrossEntropySettings,
    out: Tensor,
) -> None:
    o, part = s.options(class_weight), s.part()
    backend("cross_entropy", logits).gradient(
        logits, transform, labels, slopes, part.options(o) if part else o, out
    )
