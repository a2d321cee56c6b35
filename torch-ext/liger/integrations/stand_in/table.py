"""The paths of `liger_kernel`, and the names at each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import nn
from ...nn import functional as F
from .. import entry_points
from . import causal_loss, chunked, grpo, helpers, layers, models, ops
from .absent import PACKAGE


def _of(home: Any, names: str) -> dict[str, Any]:
    return {name: getattr(home, name) for name in names.split()}


class _Function:
    """In place of an `autograd.Function`, a class with only its `apply`. Our ops bring their backward."""

    def __init_subclass__(cls) -> None:
        if own := sorted(vars(cls).keys() & {"forward", "backward", "setup_context"}):
            raise TypeError(
                f"{cls.__name__} overrides {' and '.join(own)}, which liger's {cls.__bases__[0].__name__} "
                "never calls. Derive it from torch.autograd.Function."
            )


def _functions(**applies: Callable[..., Any]) -> dict[str, Any]:
    classes = {}
    for name, apply in applies.items():
        home = "chunked_loss" if apply.__module__ == chunked.__name__ else "ops"  # where pickle finds it
        members = {"apply": staticmethod(apply), "__module__": f"{PACKAGE}.{home}"}
        classes[name] = type(name, (_Function,), members)
    return classes


_TRANSFORMERS = {
    "auto_model": _of(entry_points, "AutoLigerKernelForCausalLM"),
    "cross_entropy": _of(nn, "LigerCrossEntropyLoss"),
    "dyt": _of(nn, "LigerDyT"),
    "fused_add_rms_norm": _of(nn, "LigerFusedAddRMSNorm"),
    "fused_ce_tvd": _of(nn, "LigerFusedCETVDLoss"),
    "fused_linear_cross_entropy": _of(nn, "LigerFusedLinearCrossEntropyLoss"),
    "fused_linear_jsd": _of(nn, "LigerFusedLinearJSD"),
    "fused_linear_kl_div": _of(nn, "LigerFusedLinearKLDivLoss"),
    "fused_linear_score_centering": _of(nn, "LigerFusedLinearScoreCenteringLoss ISCorrection"),
    "fused_neighborhood_attention": _of(
        nn,
        "LigerFusedNeighborhoodAttention LigerFusedNeighborhoodAttentionLayer "
        "LigerFusedNeighborhoodAttentionConfig",
    ),
    "geglu": _of(nn, "LigerGEGLUMLP") | _of(layers, "LigerGEGLUMLPForGemma4"),
    "group_norm": _of(nn, "LigerGroupNorm"),
    "grpo_loss": _of(grpo, "triton_grpo_loss"),
    "jsd": _of(nn, "LigerJSD"),
    "kl_div": _of(nn, "LigerKLDIVLoss"),
    "layer_norm": _of(nn, "LigerLayerNorm"),
    "llama4_rope": _of(nn, "liger_llama4_text_rotary_pos_emb liger_llama4_vision_rotary_pos_emb"),
    "mhc": _of(nn, "LigerMHC"),
    "mlp": _of(nn, "LigerMLP LigerFalconH1MLP"),
    "modulated_rms_norm": _of(nn, "LigerModulatedRMSNorm"),
    "monkey_patch": {
        **{function.__name__: function for function in map(models.function_for, models.FAMILIES)},
        "_apply_liger_kernel": models.apply_to_model_type,
        "_apply_liger_kernel_to_instance": models.apply_to_instance,
    },
    "multi_token_attention": _of(nn, "LigerMultiTokenAttention"),
    "poly_norm": _of(nn, "LigerPolyNorm"),
    "qwen2vl_mrope": {"liger_multimodal_rotary_pos_emb": F.liger_qwen2vl_mrope},
    "relu_squared": _of(nn, "LigerReLUSquared"),
    "rms_norm": {
        **_of(nn, "LigerRMSNorm LigerRMSNormForMuseGlimmer LigerRMSNormForMuseGlimmerTextCentered"),
        **dict.fromkeys(("LigerRMSNormForGlm4", "LigerRMSNormForOlmo2"), nn.LigerRMSNorm),
        **dict.fromkeys(
            ("LigerRMSNormForGemma", "LigerRMSNormForGemma2", "LigerRMSNormForQwen3Next"),
            nn.LigerRMSNormForMuseGlimmerTextCentered,
        ),
        "LigerRMSNormForGemma3": layers.LigerRMSNormForGemma3,
        "LigerRMSNormForGemma4": nn.LigerRMSNormForMuseGlimmer,
    },
    "rope": _of(nn, "liger_rotary_pos_emb")
    | _of(layers, "liger_rotary_pos_emb_gpt_oss liger_rotary_pos_emb_vision"),
    "softmax": _of(nn, "LigerSoftmax"),
    "sparsemax": _of(nn, "LigerSparsemax"),
    "swiglu": {
        **_of(nn, "LigerSwiGLUMLP LigerSwiGLUMLPForMuseGlimmer LigerPhi3SwiGLUMLP LigerFalconH1SwiGLUMLP"),
        **_of(nn, "LigerQwen3MoeSwiGLUMLP LigerBlockSparseTop2MLP LigerExperts"),
        **_of(layers, "LigerHunyuanV1SwiGLUMLP"),
    },
    "tiled_mlp": _of(nn, "LigerTiledGEGLUMLP LigerTiledSwiGLUMLP"),
    "trainer_integration": {"_apply_liger_kernel": models.apply_to_model_type},
    "tvd": _of(nn, "LigerTVDLoss"),
    "vocab_parallel_cross_entropy": _of(nn, "LigerVocabParallelCrossEntropy"),
}

_OPS = {
    "attn_res": _functions(LigerAttnResFunction=F.liger_attn_res),
    "cross_entropy": _functions(LigerCrossEntropyFunction=ops.cross_entropy),
    "dyt": _functions(LigerDyTFunction=F.liger_dyt),
    "fused_add_rms_norm": _functions(LigerFusedAddRMSNormFunction=F.liger_fused_add_rms_norm),
    "fused_ce_tvd": _functions(LigerFusedCETVDFunction=ops.cross_entropy_tvd),
    "fused_linear_cross_entropy": _functions(LigerFusedLinearCrossEntropyFunction=ops.linear_cross_entropy)
    | _of(ops, "fused_linear_cross_entropy_forward fused_linear_cross_entropy_backward"),
    "fused_linear_jsd": _functions(LigerFusedLinearJSDFunction=ops.linear_jsd),
    "fused_linear_kl_div": _functions(LigerFusedLinearKLDivFunction=F.liger_fused_linear_kl_div),
    "fused_linear_scaled_cross_entropy": _functions(
        LigerFusedLinearScaledCrossEntropyFunction=ops.scaled_cross_entropy,
        LigerFusedLinearScaledCrossEntropyTPFunction=F.liger_fused_linear_scaled_cross_entropy_tp,
    ),
    "fused_linear_score_centering": _functions(LigerFusedLinearScoreCenteringFunction=ops.score_centering)
    | _of(nn, "ISCorrection"),
    "fused_moe": _functions(LigerFusedMoEFunction=ops.moe),
    "fused_neighborhood_attention": _functions(
        LigerFusedNeighborhoodAttentionFunction=F.liger_fused_neighborhood_attention
    ),
    "geglu": _functions(LigerGELUMulFunction=F.liger_geglu),
    "group_norm": _functions(LigerGroupNormFunction=F.liger_group_norm),
    "grpo_loss": _functions(GrpoLossFunction=grpo.grpo_loss) | _of(grpo, "fused_selective_log_softmax"),
    "jsd": _functions(LigerJSDFunction=ops.jsd),
    "kl_div": _functions(LigerKLDivLossFunction=ops.kl_div),
    "layer_norm": _functions(LigerLayerNormFunction=F.liger_layer_norm),
    "llama4_rope": _functions(LigerLlama4RopeFunction=ops.llama4_rope),
    "mhc": _functions(
        LigerMHCCoeffsFunction=ops.mhc_coeffs,
        LigerMHCPreFunction=F.liger_mhc_pre,
        LigerMHCPostResFunction=F.liger_mhc_post_res,
    ),
    "mlp": _functions(LigerMLPFunction=ops.mlp),
    "modulated_rms_norm": _functions(LigerModulatedRMSNormFunction=F.liger_modulated_rms_norm),
    "multi_token_attention": _functions(LigerMultiTokenAttentionFunction=F.liger_multi_token_attention),
    "poly_norm": _functions(LigerPolyNormFunction=F.liger_poly_norm),
    "qwen2vl_mrope": _functions(LigerQwen2VLMRopeFunction=F.liger_qwen2vl_mrope),
    "relu_squared": _functions(LigerReLUSquaredFunction=F.liger_relu_squared),
    "rms_norm": _functions(LigerRMSNormFunction=ops.rms_norm),
    "rope": _functions(LigerRopeFunction=F.liger_rope, LigerStridedRopeFunction=ops.strided_rope),
    "softmax": _functions(LigerSoftmaxFunction=F.liger_softmax),
    "sparsemax": _functions(LigerSparsemaxFunction=F.liger_sparsemax),
    "swiglu": _functions(LigerSiLUMulFunction=ops.swiglu, LigerFusedGateUpSiLUMulFunction=ops.packed_swiglu),
    "tiled_mlp": _functions(LigerTiledMLPFunction=ops.apply_tiled_mlp) | _of(ops, "apply_tiled_mlp"),
    "tvd": _functions(LigerTVDLossFunction=ops.tvd),
    "vocab_parallel_cross_entropy": _functions(LigerVocabParallelCEFunction=ops.vocab_parallel_cross_entropy),
}

_EMBEDDING = _functions(LigerEmbeddingFunction=ops.embedding)

#: Scripts also import these from the module that wraps them.
_WRAPPED = {
    "cross_entropy": "LigerCrossEntropyFunction",
    "fused_linear_cross_entropy": "LigerFusedLinearCrossEntropyFunction",
    "geglu": "LigerGELUMulFunction",
    "jsd": "LigerJSDFunction",
    "layer_norm": "LigerLayerNormFunction",
    "rms_norm": "LigerRMSNormFunction",
    "swiglu": "LigerSiLUMulFunction",
}
for _module, _function in _WRAPPED.items():
    _TRANSFORMERS[_module][_function] = _OPS[_module][_function]

_CHUNKED = {
    "cosine_similarity_loss": _of(nn, "LigerFusedLinearCosineSimilarityLoss")
    | _functions(LigerFusedLinearCosineSimilarityFunction=chunked.cosine),
    "cpo_loss": _of(nn, "LigerFusedLinearCPOLoss") | _functions(LigerFusedLinearCPOFunction=chunked.cpo),
    "dpo_loss": _of(nn, "LigerFusedLinearDPOLoss") | _functions(LigerFusedLinearDPOFunction=chunked.dpo),
    "grpo_loss": _of(nn, "LigerFusedLinearGRPOLoss") | _functions(LigerFusedLinearGRPOFunction=chunked.grpo),
    "jsd_loss": _of(nn, "LigerFusedLinearJSDLoss") | _functions(LigerFusedLinearJSDFunction=chunked.jsd),
    "kto_loss": _of(nn, "LigerFusedLinearKTOLoss") | _functions(LigerFusedLinearKTOFunction=chunked.kto),
    "orpo_loss": _of(nn, "LigerFusedLinearORPOLoss") | _functions(LigerFusedLinearORPOFunction=chunked.orpo),
    "simpo_loss": _of(nn, "LigerFusedLinearSimPOLoss")
    | _functions(LigerFusedLinearSimPOFunction=chunked.simpo),
}


def _package(path: str, modules: dict[str, dict[str, Any]], **own: Any) -> dict[str, dict[str, Any]]:
    """The package has its modules' names too."""
    names = {name: value for module in modules.values() for name, value in module.items()}
    return {path: names | own, **{f"{path}.{name}": module for name, module in modules.items()}}


#: A path below `liger_kernel` -> the names of that module.
PATHS: dict[str, dict[str, Any]] = {
    "": {},
    **_package("transformers", _TRANSFORMERS, **_of(entry_points, "is_transformers_available")),
    **_package("transformers.experimental", {"embedding": _of(nn, "LigerEmbedding")}),
    **_package("ops", _OPS, **_EMBEDDING),
    **_package("ops.experimental", {"embedding": _EMBEDDING}),
    **_package("chunked_loss", _CHUNKED),
    "chunked_loss.functional": {f"liger_fused_linear_{name}": getattr(chunked, name) for name in chunked.ALL},
    "transformers.functional": _of(F, " ".join(F.__all__)),
    "transformers.model": {},
    "transformers.model.loss_utils": _of(
        causal_loss, "LigerForCausalLMLoss fixed_fused_linear_cross_entropy unpack_cross_entropy_result"
    ),
    "chunked_loss.fused_linear_distillation": _of(helpers, "LigerFusedLinearDistillationBase"),
    "ops.utils": _of(helpers, "calculate_settings compare_version ensure_contiguous is_hip"),
    "utils": _of(helpers, "infer_device is_npu_available"),
}


def made_on_demand(path: str, name: str) -> Any:
    """The names that need transformers or Triton, or None."""
    if path in ("transformers", "transformers.monkey_patch") and name.startswith(entry_points.PREFIX):
        return models.function_named(name)
    if (path, name) == ("transformers.monkey_patch", "MODEL_TYPE_TO_APPLY_LIGER_FN"):
        return models.functions_by_model_type()
    if (path, name) == ("ops.utils", "torch_to_triton_dtype"):
        return helpers.triton_dtypes()
    return None
