"""Cross entropy as modules: on logits, and fused with the head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..ops.cross_entropy import op as cross_entropy
from ..ops.cross_entropy.terms import CrossEntropyResult, CrossEntropySettings
from ..ops.head.linear_cross_entropy import op as linear_cross_entropy
from ..ops.logits.labels import to_device_of
from .options import Configured


class ExtraOutputs(NamedTuple):
    """liger-kernel's `return_*` switches: which fields of `CrossEntropyOutput` are wanted."""

    z_loss: bool
    token_accuracy: bool
    predicted_tokens: bool


@dataclass
class CrossEntropyOutput:
    """The loss, and the extras that were asked for. Only the loss has a gradient."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def cross_entropy_settings(
    ignore_index: int, reduction: str, label_smoothing: float, lse_square_scale: float, softcap: float | None,
    by_probability: bool, extras: ExtraOutputs, logit_scale: float = 1.0,
) -> CrossEntropySettings:  # fmt: skip
    """The op's settings from liger-kernel's arguments. They are not checked yet."""
    predict = extras.token_accuracy or extras.predicted_tokens
    options = (ignore_index, reduction, label_smoothing, lse_square_scale, logit_scale, softcap)
    return CrossEntropySettings(*options, by_probability, predict=predict)


def cross_entropy_output(
    result: CrossEntropyResult, target: Tensor, reduction: str, extras: ExtraOutputs
) -> Tensor | CrossEntropyOutput:
    """The op's result in liger-kernel's form: the bare loss, unless an extra output is wanted."""
    (loss, z_losses, predicted), reduced = result, reduction != "none"
    if not any(extras):
        return loss
    z_loss = accuracy = None
    if extras.z_loss:
        z_loss = z_losses.sum() if reduced else z_losses
    if predicted is not None and extras.token_accuracy:
        counted = predicted >= 0  # an ignored token's prediction is negative
        accuracy = (counted & (predicted == to_device_of(predicted, target))).float()
        if reduced:
            accuracy = accuracy.sum() / counted.sum().clamp(min=1)
    return CrossEntropyOutput(loss, z_loss, accuracy, predicted if extras.predicted_tokens else None)


@dataclass(eq=False, repr=False)
class _CrossEntropy(Configured):
    """The options that the two modules share. Each takes them in its own order."""

    ignore_index: int
    lse_square_scale: float
    label_smoothing: float
    reduction: str
    softcap: float | None
    logit_scale: float
    use_token_scaling: bool
    return_z_loss: bool
    return_token_accuracy: bool
    return_predicted_tokens: bool

    def _extras(self) -> ExtraOutputs:
        return ExtraOutputs(self.return_z_loss, self.return_token_accuracy, self.return_predicted_tokens)

    def _check(self) -> CrossEntropySettings:
        return cross_entropy_settings(
            self.ignore_index, self.reduction, self.label_smoothing, self.lse_square_scale, self.softcap,
            self.use_token_scaling, self._extras(), self.logit_scale,
        ).checked()  # fmt: skip


class LigerCrossEntropyLoss(_CrossEntropy):
    """`functional.cross_entropy`. `weight` is `class_weight`, and `lse_square_scale` is `z_loss`.

    With any of the `return_` switches, the result is a `CrossEntropyOutput`. The loss is always in fp32
    and the logits are never overwritten, so `loss_dtype` and `in_place` have no effect.
    """

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
        *,
        logit_scale: float = 1.0,
        use_token_scaling: bool = False,
    ) -> None:
        options = (ignore_index, lse_square_scale, label_smoothing, reduction, softcap, logit_scale)
        extras = (return_z_loss, return_token_accuracy, return_predicted_tokens)
        super().__init__(*options, use_token_scaling, *extras)
        checks.one_of("loss_dtype", loss_dtype, (None, torch.float32))
        self.register_buffer("weight", weight, persistent=False)

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        result = cross_entropy.evaluate(_input, target, self.weight, None, self._check())
        return cross_entropy_output(result, target, self.reduction, self._extras())


class LigerFusedLinearCrossEntropyLoss(_CrossEntropy):
    """`functional.linear_cross_entropy`, with the weight as the first argument.

    `ce_weight` is `class_weight`. `use_token_scaling` multiplies each token's loss by its label's
    probability, taken as a constant. The rest is as in `LigerCrossEntropyLoss`.
    """

    ce_weight: Tensor | None

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        *,
        logit_scale: float = 1.0,
        scratch_bytes: int | None = None,
        skip_ignored: bool | None = None,
    ) -> None:
        options = (ignore_index, lse_square_scale, label_smoothing, reduction, softcap, logit_scale)
        extras = (return_z_loss, return_token_accuracy, return_predicted_tokens)
        super().__init__(*options, use_token_scaling, *extras)
        self.register_buffer("ce_weight", ce_weight, persistent=False)
        self.accum_dtype = accum_dtype
        self.scratch_bytes = scratch_bytes
        self.skip_ignored = skip_ignored

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        rest = (self._check(), self.scratch_bytes, self.accum_dtype, self.skip_ignored)
        result = linear_cross_entropy.evaluate(_input, lin_weight, target, bias, self.ce_weight, None, *rest)
        return cross_entropy_output(result, target, self.reduction, self._extras())


@dataclass(eq=False, repr=False)
class LigerVocabParallelCrossEntropy(Configured):
    """Each token's cross entropy, from logits whose vocabulary is sharded evenly over `tp_group`.

    The formula "megatron" spreads `label_smoothing` over the other classes, "pytorch" over all.
    Without a group, the logits cover the whole vocabulary.
    """

    ignore_index: int = -100
    label_smoothing: float = 0.0
    reduction: str = "none"
    label_smoothing_formula: str = "pytorch"
    label_smoothing_mode: str = "global"

    def _check(self) -> None:
        checks.one_of("label_smoothing_formula", self.label_smoothing_formula, ("pytorch", "megatron"))
        checks.one_of("label_smoothing_mode", self.label_smoothing_mode, ("global", "partition"))
        CrossEntropySettings(self.ignore_index, self.reduction, self.label_smoothing).checked()

    def forward(self, vocab_parallel_logits: Tensor, target: Tensor, tp_group: Any = None) -> Tensor:
        checks.floating("vocab_parallel_logits", vocab_parallel_logits)
        checks.has_features("vocab_parallel_logits", vocab_parallel_logits)
        ranks = 1 if tp_group is None else tp_group.size()
        vocabulary, smoothing = ranks * vocab_parallel_logits.shape[-1], self.label_smoothing
        if smoothing and ranks > 1 and self.label_smoothing_mode == "partition":
            raise ValueError(
                "label_smoothing_mode is 'partition', which gives each rank another loss, expected 'global'"
            )
        if self.label_smoothing_formula == "megatron" and vocabulary > 1:
            smoothing *= vocabulary / (vocabulary - 1)
        settings = CrossEntropySettings(self.ignore_index, self.reduction, smoothing)
        if ranks > 1:
            settings = settings._replace(group=tp_group.group_name, split_vocabulary=vocabulary)
        return cross_entropy.evaluate(vocab_parallel_logits, target, None, None, settings).loss
