"""The modules of the stand-in for `liger_kernel`, and what each name in them is bound to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import nn
from ...nn import functional as F
from .. import entry_points
from . import causal_loss, chunked_loss, functions, grpo, helpers, layers, models
from .absent import PACKAGE


def _names_from(home: object, names: str) -> dict[str, Any]:
    """The attributes of `home` that the space-separated `names` list."""
    return {name: getattr(home, name) for name in names.split()}


class _FunctionStandIn:
    """Stands in for an `autograd.Function`, with only an `apply`: our ops are differentiable already."""

    def __init_subclass__(cls) -> None:
        if own := sorted(vars(cls).keys() & {"forward", "backward", "setup_context"}):
            raise TypeError(
                f"{cls.__name__} overrides {' and '.join(own)}, which liger's {cls.__bases__[0].__name__} "
                "never calls. Derive it from torch.autograd.Function."
            )


def _function_classes(**applies: Callable[..., Any]) -> dict[str, Any]:
    """For each keyword, a `_FunctionStandIn` class of that name whose `apply` is the given function."""
    classes = {}
    for name, apply in applies.items():
        home = "chunked_loss" if apply.__module__ == chunked_loss.__name__ else "ops"  # where pickle finds it
        members = {"apply": staticmethod(apply), "__module__": f"{PACKAGE}.{home}"}
        classes[name] = type(name, (_FunctionStandIn,), members)
    return classes


#: For each submodule of `liger_kernel.transformers`, its names. `_OPS` and `_CHUNKED` have the same form.
_TRANSFORMERS = {
    "auto_model": _names_from(entry_points, "AutoLigerKernelForCausalLM"),
    "cross_entropy": _names_from(nn, "LigerCrossEntropyLoss"),
    "dyt": _names_from(nn, "LigerDyT"),
    "fused_add_rms_norm": _names_from(nn, "LigerFusedAddRMSNorm"),
    "fused_ce_tvd": _names_from(nn, "LigerFusedCETVDLoss"),
    "fused_linear_cross_entropy": _names_from(nn, "LigerFusedLinearCrossEntropyLoss"),
    "fused_linear_jsd": _names_from(nn, "LigerFusedLinearJSD"),
    "fused_linear_kl_div": _names_from(nn, "LigerFusedLinearKLDivLoss"),
    "fused_linear_score_centering": _names_from(nn, "LigerFusedLinearScoreCenteringLoss ISCorrection"),
    "fused_neighborhood_attention": _names_from(
        nn,
        "LigerFusedNeighborhoodAttention LigerFusedNeighborhoodAttentionLayer "
        "LigerFusedNeighborhoodAttentionConfig",
    ),
    "geglu": _names_from(nn, "LigerGEGLUMLP") | _names_from(layers, "LigerGEGLUMLPForGemma4"),
    "group_norm": _names_from(nn, "LigerGroupNorm"),
    "grpo_loss": _names_from(grpo, "triton_grpo_loss"),
    "jsd": _names_from(nn, "LigerJSD"),
    "kl_div": _names_from(nn, "LigerKLDIVLoss"),
    "layer_norm": _names_from(nn, "LigerLayerNorm"),
    "llama4_rope": _names_from(nn, "liger_llama4_text_rotary_pos_emb liger_llama4_vision_rotary_pos_emb"),
    "mhc": _names_from(nn, "LigerMHC"),
    "mlp": _names_from(nn, "LigerMLP LigerFalconH1MLP"),
    "modulated_rms_norm": _names_from(nn, "LigerModulatedRMSNorm"),
    "monkey_patch": {
        **{function.__name__: function for function in map(models.function_for, models.FAMILIES)},
        "_apply_liger_kernel": models.apply_to_model_type,
        "_apply_liger_kernel_to_instance": models.apply_to_instance,
    },
    "multi_token_attention": _names_from(nn, "LigerMultiTokenAttention"),
    "poly_norm": _names_from(nn, "LigerPolyNorm"),
    "qwen2vl_mrope": {"liger_multimodal_rotary_pos_emb": F.liger_qwen2vl_mrope},
    "relu_squared": _names_from(nn, "LigerReLUSquared"),
    "rms_norm": {
        **_names_from(nn, "LigerRMSNorm LigerRMSNormForMuseGlimmer LigerRMSNormForMuseGlimmerTextCentered"),
        **dict.fromkeys(("LigerRMSNormForGlm4", "LigerRMSNormForOlmo2"), nn.LigerRMSNorm),
        **dict.fromkeys(
            ("LigerRMSNormForGemma", "LigerRMSNormForGemma2", "LigerRMSNormForQwen3Next"),
            nn.LigerRMSNormForMuseGlimmerTextCentered,
        ),
        "LigerRMSNormForGemma3": layers.LigerRMSNormForGemma3,
        "LigerRMSNormForGemma4": nn.LigerRMSNormForMuseGlimmer,
    },
    "rope": _names_from(nn, "liger_rotary_pos_emb")
    | _names_from(layers, "liger_rotary_pos_emb_gpt_oss liger_rotary_pos_emb_vision"),
    "softmax": _names_from(nn, "LigerSoftmax"),
    "sparsemax": _names_from(nn, "LigerSparsemax"),
    "swiglu": {
        **_names_from(
            nn, "LigerSwiGLUMLP LigerSwiGLUMLPForMuseGlimmer LigerPhi3SwiGLUMLP LigerFalconH1SwiGLUMLP"
        ),
        **_names_from(nn, "LigerQwen3MoeSwiGLUMLP LigerBlockSparseTop2MLP LigerExperts"),
        **_names_from(layers, "LigerHunyuanV1SwiGLUMLP"),
    },
    "tiled_mlp": _names_from(nn, "LigerTiledGEGLUMLP LigerTiledSwiGLUMLP"),
    "trainer_integration": {"_apply_liger_kernel": models.apply_to_model_type},
    "tvd": _names_from(nn, "LigerTVDLoss"),
    "vocab_parallel_cross_entropy": _names_from(nn, "LigerVocabParallelCrossEntropy"),
}

_OPS = {
    "attn_res": _function_classes(LigerAttnResFunction=F.liger_attn_res),
    "cross_entropy": _function_classes(LigerCrossEntropyFunction=functions.cross_entropy),
    "dyt": _function_classes(LigerDyTFunction=F.liger_dyt),
    "fused_add_rms_norm": _function_classes(LigerFusedAddRMSNormFunction=F.liger_fused_add_rms_norm),
    "fused_ce_tvd": _function_classes(LigerFusedCETVDFunction=functions.cross_entropy_tvd),
    "fused_linear_cross_entropy": _function_classes(
        LigerFusedLinearCrossEntropyFunction=functions.linear_cross_entropy
    )
    | _names_from(functions, "fused_linear_cross_entropy_forward fused_linear_cross_entropy_backward"),
    "fused_linear_jsd": _function_classes(LigerFusedLinearJSDFunction=functions.linear_jsd),
    "fused_linear_kl_div": _function_classes(LigerFusedLinearKLDivFunction=F.liger_fused_linear_kl_div),
    "fused_linear_scaled_cross_entropy": _function_classes(
        LigerFusedLinearScaledCrossEntropyFunction=functions.scaled_cross_entropy,
        LigerFusedLinearScaledCrossEntropyTPFunction=F.liger_fused_linear_scaled_cross_entropy_tp,
    ),
    "fused_linear_score_centering": _function_classes(
        LigerFusedLinearScoreCenteringFunction=functions.score_centering
    )
    | _names_from(nn, "ISCorrection"),
    "fused_moe": _function_classes(LigerFusedMoEFunction=functions.moe),
    "fused_neighborhood_attention": _function_classes(
        LigerFusedNeighborhoodAttentionFunction=F.liger_fused_neighborhood_attention
    ),
    "geglu": _function_classes(LigerGELUMulFunction=F.liger_geglu),
    "group_norm": _function_classes(LigerGroupNormFunction=F.liger_group_norm),
    "grpo_loss": _function_classes(GrpoLossFunction=grpo.grpo_loss)
    | _names_from(grpo, "fused_selective_log_softmax"),
    "jsd": _function_classes(LigerJSDFunction=functions.jsd),
    "kl_div": _function_classes(LigerKLDivLossFunction=functions.kl_div),
    "layer_norm": _function_classes(LigerLayerNormFunction=F.liger_layer_norm),
    "llama4_rope": _function_classes(LigerLlama4RopeFunction=functions.llama4_rope),
    "mhc": _function_classes(
        LigerMHCCoeffsFunction=functions.mhc_coeffs,
        LigerMHCPreFunction=F.liger_mhc_pre,
        LigerMHCPostResFunction=F.liger_mhc_post_res,
    ),
    "mlp": _function_classes(LigerMLPFunction=functions.mlp),
    "modulated_rms_norm": _function_classes(LigerModulatedRMSNormFunction=F.liger_modulated_rms_norm),
    "multi_token_attention": _function_classes(
        LigerMultiTokenAttentionFunction=F.liger_multi_token_attention
    ),
    "poly_norm": _function_classes(LigerPolyNormFunction=F.liger_poly_norm),
    "qwen2vl_mrope": _function_classes(LigerQwen2VLMRopeFunction=F.liger_qwen2vl_mrope),
    "relu_squared": _function_classes(LigerReLUSquaredFunction=F.liger_relu_squared),
    "rms_norm": _function_classes(LigerRMSNormFunction=functions.rms_norm),
    "rope": _function_classes(
        LigerRopeFunction=F.liger_rope, LigerStridedRopeFunction=functions.strided_rope
    ),
    "softmax": _function_classes(LigerSoftmaxFunction=F.liger_softmax),
    "sparsemax": _function_classes(LigerSparsemaxFunction=F.liger_sparsemax),
    "swiglu": _function_classes(
        LigerSiLUMulFunction=functions.swiglu, LigerFusedGateUpSiLUMulFunction=functions.packed_swiglu
    ),
    "tiled_mlp": _function_classes(LigerTiledMLPFunction=functions.apply_tiled_mlp)
    | _names_from(functions, "apply_tiled_mlp"),
    "tvd": _function_classes(LigerTVDLossFunction=functions.tvd),
    "vocab_parallel_cross_entropy": _function_classes(
        LigerVocabParallelCEFunction=functions.vocab_parallel_cross_entropy
    ),
}

_EMBEDDING = _function_classes(LigerEmbeddingFunction=functions.embedding)

#: Scripts also import these `Function`s from the submodule of `transformers` that uses them.
_REEXPORTED = {
    "cross_entropy": "LigerCrossEntropyFunction",
    "fused_linear_cross_entropy": "LigerFusedLinearCrossEntropyFunction",
    "geglu": "LigerGELUMulFunction",
    "jsd": "LigerJSDFunction",
    "layer_norm": "LigerLayerNormFunction",
    "rms_norm": "LigerRMSNormFunction",
    "swiglu": "LigerSiLUMulFunction",
}
for _module, _function in _REEXPORTED.items():
    _TRANSFORMERS[_module][_function] = _OPS[_module][_function]

_CHUNKED = {
    "cosine_similarity_loss": _names_from(nn, "LigerFusedLinearCosineSimilarityLoss")
    | _function_classes(LigerFusedLinearCosineSimilarityFunction=chunked_loss.cosine),
    "cpo_loss": _names_from(nn, "LigerFusedLinearCPOLoss")
    | _function_classes(LigerFusedLinearCPOFunction=chunked_loss.cpo),
    "dpo_loss": _names_from(nn, "LigerFusedLinearDPOLoss")
    | _function_classes(LigerFusedLinearDPOFunction=chunked_loss.dpo),
    "grpo_loss": _names_from(nn, "LigerFusedLinearGRPOLoss")
    | _function_classes(LigerFusedLinearGRPOFunction=chunked_loss.grpo),
    "jsd_loss": _names_from(nn, "LigerFusedLinearJSDLoss")
    | _function_classes(LigerFusedLinearJSDFunction=chunked_loss.jsd),
    "kto_loss": _names_from(nn, "LigerFusedLinearKTOLoss")
    | _function_classes(LigerFusedLinearKTOFunction=chunked_loss.kto),
    "orpo_loss": _names_from(nn, "LigerFusedLinearORPOLoss")
    | _function_classes(LigerFusedLinearORPOFunction=chunked_loss.orpo),
    "simpo_loss": _names_from(nn, "LigerFusedLinearSimPOLoss")
    | _function_classes(LigerFusedLinearSimPOFunction=chunked_loss.simpo),
}


def _package(path: str, modules: dict[str, dict[str, Any]], **own: Any) -> dict[str, dict[str, Any]]:
    """The table's entries for a package and its submodules. The package re-exports all their names."""
    names = {name: value for module in modules.values() for name, value in module.items()}
    return {path: names | own, **{f"{path}.{name}": module for name, module in modules.items()}}


#: For each module, by its dotted path below `liger_kernel`, its names and their values.
PATHS: dict[str, dict[str, Any]] = {
    "": {},
    **_package("transformers", _TRANSFORMERS, **_names_from(entry_points, "is_transformers_available")),
    **_package("transformers.experimental", {"embedding": _names_from(nn, "LigerEmbedding")}),
    **_package("ops", _OPS, **_EMBEDDING),
    **_package("ops.experimental", {"embedding": _EMBEDDING}),
    **_package("chunked_loss", _CHUNKED),
    "chunked_loss.functional": {
        f"liger_fused_linear_{name}": getattr(chunked_loss, name) for name in chunked_loss.ALL
    },
    "transformers.functional": _names_from(F, " ".join(F.__all__)),
    "transformers.model": {},
    "transformers.model.loss_utils": _names_from(
        causal_loss, "LigerForCausalLMLoss fixed_fused_linear_cross_entropy unpack_cross_entropy_result"
    ),
    "chunked_loss.fused_linear_distillation": _names_from(helpers, "LigerFusedLinearDistillationBase"),
    "ops.utils": _names_from(helpers, "calculate_settings compare_version ensure_contiguous is_hip"),
    "utils": _names_from(helpers, "infer_device is_npu_available"),
}


def made_on_demand(path: str, name: str) -> object:
    """The value of a name that cannot be made without importing transformers or Triton; None for others."""
    if path in ("transformers", "transformers.monkey_patch") and name.startswith(entry_points.PREFIX):
        return models.function_named(name)
    if (path, name) == ("transformers.monkey_patch", "MODEL_TYPE_TO_APPLY_LIGER_FN"):
        return models.functions_by_model_type()
    if (path, name) == ("ops.utils", "torch_to_triton_dtype"):
        return helpers.triton_dtypes()
    return None
