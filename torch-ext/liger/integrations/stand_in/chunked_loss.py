"""`liger_kernel.chunked_loss.functional`: the preference, RL and distillation losses as functions.

Each takes the options and the inputs of one of our loss modules in a single list of arguments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ... import nn

#: The functions that this module defines. liger-kernel calls each `liger_fused_linear_<name>`.
ALL = ("cosine", "cpo", "dpo", "grpo", "jsd", "kto", "orpo", "simpo")


def _as_function(module: Any, arguments: str, **defaults: Any) -> Callable[..., Any]:
    """A function that builds the loss module `module` from its options, and calls it on the other arguments.

    `arguments` names the positional ones, in liger-kernel's order. `defaults` are those of its defaults that
    differ from the module's.
    """
    names, fields = arguments.split(), {field.name for field in dataclasses.fields(module)}

    def apply(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names):
            raise TypeError(f"{len(args)} arguments were given, expected at most {', '.join(names)}")
        given = {**defaults, **dict(**dict(zip(names, args)), **kwargs)}
        if "weight" in given:
            given["lin_weight"] = given.pop("weight")
        options = {name: given.pop(name) for name in names if name in fields and name in given}
        return module(**options)(**given)

    apply.__doc__ = f"`liger.nn.{module.__name__}` of {', '.join(names)}."
    return apply


_DISTILLATION = (
    "student_input student_weight teacher_input teacher_weight true_labels student_bias teacher_bias "
    "weight_hard_loss weight_soft_loss beta ignore_index temperature compiled chunk_size "
    "return_soft_hard_loss"
)
_REFERENCE_FREE = (
    "_input weight target bias ignore_index beta alpha label_smoothing compute_nll_loss compiled"
)

cosine = _as_function(nn.LigerFusedLinearCosineSimilarityLoss, _DISTILLATION)
jsd = _as_function(nn.LigerFusedLinearJSDLoss, _DISTILLATION)
cpo = _as_function(nn.LigerFusedLinearCPOLoss, f"{_REFERENCE_FREE} average_log_prob chunk_size")
simpo = _as_function(
    nn.LigerFusedLinearSimPOLoss, f"{_REFERENCE_FREE} gamma chunk_size", compute_nll_loss=False
)
orpo = _as_function(
    nn.LigerFusedLinearORPOLoss,
    "_input weight target bias ignore_index beta compute_nll_loss nll_target compiled chunk_size",
)
dpo = _as_function(
    nn.LigerFusedLinearDPOLoss,
    "_input weight target bias ref_input ref_weight ref_bias ignore_index beta compute_nll_loss compiled "
    "use_ref_model average_log_prob chunk_size loss_type label_smoothing discopop_tau alpha",
)
kto = _as_function(
    nn.LigerFusedLinearKTOLoss,
    "_input weight target preference_labels bias ref_input ref_weight ref_bias kl ignore_index beta compiled "
    "use_ref_model average_log_prob chunk_size",
    use_ref_model=True,
)
grpo = _as_function(
    nn.LigerFusedLinearGRPOLoss,
    "_input weight selected_token_ids attention_mask advantages bias ref_per_token_logps old_per_token_logps "
    "ref_input ref_weight ref_bias beta epsilon_low epsilon_high loss_type max_completion_length "
    "importance_sampling_level sapo_temperature_pos sapo_temperature_neg temperature compiled use_ref_model "
    "chunk_size vllm_is_ratio delta use_bias_correction_kl vespo_k_pos vespo_lambda_pos vespo_k_neg "
    "vespo_lambda_neg num_items_in_batch",
)
