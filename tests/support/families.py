"""A tiny model of any type in transformers, by shrinking its default config, and a batch for it."""

import contextlib
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = {
    "text": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
VOCABULARY, HIDDEN, HEADS, PATCH = 160, 64, 4, 4
VISION = {
    "hidden_size": HIDDEN, "intermediate_size": 48, "num_hidden_layers": 1, "patch_size": PATCH,
    "num_attention_heads": HEADS, "num_key_value_heads": HEADS, "head_dim": 16, "position_embedding_size": 8,
}  # fmt: skip

#: A field's name -> its tiny value. The first pattern that fits decides.
SHRINK = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*(intermediate|ffn|ff|mlp|inner|expert)(_hidden)?_(size|dim)(_mlp)?|d_ff|dff|n_inner|dim_ff": 48,
    r"index(er)?_kv_heads": 1,
    r".*(kv|key_value)_heads|num_query_groups": 2,
    r"(mamba_)?n_groups|n_group|topk_group|o_groups": 1,
    r"mamba_(n|num)_heads": 8,
    r"(.*_)?(attention_|num_|n_)heads?|attention_heads": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim|(mamba_)?d_state|(ssm_)?state_size|(mamba_)?chunk_size": 8,
    r".*head_(dim|size)|d_kv|d_head|mamba_d_head|kv_channels|.*_rank|hidden_size_per_layer_input": 16,
    r"mamba_d_ssm": 2 * HIDDEN,
    r"(.*_)?hidden_(size|dim)|d_model|n_embd|(.*_)?embed(ding)?_(dim|size)|emb_dim|dim|word_embed_proj_dim"
    r"|projection_dim|lru_width|(projector|vision)_(in|out)put_dim": HIDDEN,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(top_?)?k": 2,
    r"first_k_dense_replace": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks": 2,
    r"max_source_positions|num_mel_bins|input_feat_per_channel": 16,
    r"max_position_embeddings|n_positions|max_seq_len|position_embedding_size": 128,
    r"(spatial_)?patch_size": PATCH,
    r"image_size": 4 * PATCH,
    r"num_position_embeddings": 16,
    r"mm_tokens_per_image": 4,
}
#: Fields that may be None by default, and that a model needs.
NEEDED = r"head_dim|num_key_value_heads|num_experts(_per_tok)?|n_(routed_experts|group)|topk_group"

#: Further changes, by a pattern of model types. A dotted name is a field of a sub-config.
CHANGES = {
    r"(qwen2(_5)?_vl|paddleocr_vl|glm4v|glm46v|glmga|glm_ocr|cosmos3_edge|hunyuan_vl|ernie4_5_vl_moe)": {
        "text_config.rope_parameters": {"mrope_section": [3, 3, 2]}
    },
    r"glm4v_moe|hy_v4_vl": {"text_config.rope_parameters": {"mrope_section": [2, 1, 1]}},
    r"(m|um|long)?t5|switch_transformers|pop2piano": {"decoder_start_token_id": 0},
    r"glm5_next": {"text_config.qk_rope_head_dim": 0},
    r"llama4": {"vision_config.intermediate_size": 4 * HIDDEN},
    r"mllama": {
        "vision_config.intermediate_layers_indices": [0],
        "vision_config.vision_output_dim": 2 * HIDDEN,
        "vision_config.max_num_tiles": 1,
        "vision_config.supported_aspect_ratios": [[1, 1]],
    },
    r"muse_glimmer": {"vision_config.patch_temporal": 1, "out_hidden_size": 4 * HIDDEN},
    r"gemma4": {"vision_config": {"model_type": "gemma4_vision", **VISION}},
    r"falcon_h1": {"mlp_multipliers": [0.5, 1.5], "mamba_rms_norm": True, "lm_head_multiplier": 0.7},
    r"phi3": {"rope_parameters": {"partial_rotary_factor": 0.5}},
    r"granite": {"logits_scaling": 3.0},
    r"gemma2": {"final_logit_softcapping": 2.0},
    r"bamba": {"attn_layer_indices": [1], "mamba_n_groups": 2},
    r"recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    r"jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    r"lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    r"dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    r"dots1": {"n_shared_experts": 1},
    r"flint": {"output_router_logits": False},
    r"zaya": {"num_experts_per_tok": 1},
    r"mamba2": {"num_heads": 8},
    r"xmod": {"default_language": "en_XX"},
    r"molmo[23]": {"adapter_config.vision_feature_layer": [0, 1]},
    r"step3p7": {"text_config.sliding_window": 4},
}


def _shrunk(name, value, token_ids):
    if re.fullmatch(r".*(token_(id|index)|_token)", name) and isinstance(value, (int, list)):
        first = value[0] if isinstance(value, list) and value else value
        return (
            value
            if not isinstance(first, int) or first < 3
            else token_ids.setdefault(first, 3 + len(token_ids))
        )
    if re.search("drop|jitter", name) and isinstance(value, float):
        return 0.0
    if name in ("initializer_range", "init_std") and isinstance(value, float):
        return 0.1
    if type(value) is int or (value is None and re.fullmatch(NEEDED, name)):
        return next((tiny for pattern, tiny in SHRINK.items() if re.fullmatch(pattern, name)), value)
    return value


def _shrunk_fields(config, token_ids):
    """The fields of `config`, shrunk."""
    fields = {}
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in config.to_dict().items():
        if name == "per_layer_config":  # derived from the rest
            continue
        if isinstance(vars(config).get(name), transformers.PreTrainedConfig):
            value = _shrunk_fields(getattr(config, name), token_ids)
        elif isinstance(value, list) and len(value) == layers and name != "architectures":
            # One entry a layer: keep two kinds, the rarer last, as hybrids have them.
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
            value = [_shrunk(name, kind, token_ids) for kind in value]
        elif isinstance(value, (list, tuple)) and name in ("image_size", "patch_size"):
            value = [_shrunk(name, side, token_ids) for side in value]
        else:
            value = _shrunk(name, value, token_ids)
        fields[name] = value
    if fields.get("kv_lora_rank"):  # latent attention
        fields.update(num_key_value_heads=HEADS, head_dim=8, qk_head_dim=16)
    return {name: value for name, value in fields.items() if name != "transformers_version"}


def tiny_config(model_type):
    default = transformers.AutoConfig.for_model(model_type)
    fields = _shrunk_fields(default, {})
    if "output_router_logits" in (text := fields.get("text_config") or fields):
        text["output_router_logits"] = True
    for pattern, changes in CHANGES.items():
        for path, value in changes.items() if re.fullmatch(pattern, model_type) else ():
            *parts, name = path.split(".")
            inner = fields
            for part in parts:
                inner = inner[part]
            inner[name] = {**inner[name], **value} if isinstance(inner.get(name), dict) and value else value
    return type(default).from_dict(fields)


def tiny(task, model_type):
    """A tiny model in training mode. Vectors are random: a norm's initial weights hide a wrong offset."""
    cls, config = getattr(transformers, TASKS[task][model_type]), tiny_config(model_type)
    if task == "text" and not isinstance(config, cls.config_class):
        config = config.get_text_config(decoder=True)
    with torch.device("meta"):
        size = sum(p.numel() for p in cls(config).parameters())
    if size > 50e6:
        raise MemoryError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = cls._from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            elif not parameter.any() and parameter.is_floating_point():  # routers start as zeros
                parameter.normal_(0, 0.1)
        if (bias := getattr(model, "final_logits_bias", None)) is not None:
            bias.normal_()
    return model.train()


def _images(config):
    """One image, in each of the input formats that vision towers take."""
    vision = getattr(config, "vision_config", None)
    side, merge = 4 * PATCH, getattr(vision, "temporal_patch_size", 1)
    square, ones = torch.randn(1, 3, side, side), torch.ones(1, 1, 1, dtype=torch.long)
    sizes, grid = torch.tensor([[side, side]]), torch.tensor([[1, 4, 4]])
    yield {"pixel_values": square}
    yield {"pixel_values": square, "image_sizes": sizes}
    yield {"pixel_values": torch.randn(16, 3 * merge * PATCH**2), "image_grid_thw": grid}
    yield {"pixel_values": torch.randn(16, 3, PATCH, PATCH), "image_grid_thw": grid}
    yield {"pixel_values": square[None], "image_sizes": sizes}
    yield {"pixel_values": square[None, None], "aspect_ratio_ids": ones[0], "aspect_ratio_mask": ones}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    yield {"pixel_values": torch.rand(1, 36, 3 * PATCH**2), "image_position_ids": places}


def _text(model, length, image_tokens=0):
    ids = torch.randint(
        40, VOCABULARY, (1 if image_tokens else 2, length), generator=torch.Generator().manual_seed(2)
    )
    if image_tokens:
        ids = torch.cat(
            (ids[:, :2], torch.full((1, image_tokens), model.config.image_token_id), ids[:, 2:]), 1
        )
    labels = ids.masked_fill(ids < 40, -100)
    labels[0, :3] = -100
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    if not type(model).__name__.endswith("ForMaskedLM"):
        inputs["use_cache"] = False
    for name in ("token_type_ids", "mm_token_type_ids"):
        if name in inspect.signature(model.forward).parameters:
            inputs[name] = (ids < 40).long()
    return inputs


def _speech(model, length):
    """Audio in the first of the usual shapes that the model accepts, with labels; or None."""
    labels = _text(model, length)["labels"]
    for shape in ((2, 16, 32), (2, 32, 16), (2, 4000)):
        with contextlib.suppress(Exception), torch.no_grad():
            inputs = {model.main_input_name: torch.randn(shape), "labels": labels}
            model(**inputs)
            return inputs
    return None


def batch_for(model, length=9):
    """A batch with an image or audio if the model accepts one of the usual formats, and otherwise of text."""
    if model.main_input_name in ("input_features", "input_values") and (sound := _speech(model, length)):
        return sound
    takes = inspect.signature(model.forward).parameters
    for image in _images(model.config) if "pixel_values" in takes else ():
        image = {name: t for name, t in image.items() if name in takes}
        for tokens in (16, 4, 1, 17, 36, 6):
            with contextlib.suppress(Exception), torch.no_grad():
                inputs = {**_text(model, length, tokens), **image}
                model(**inputs)
                return inputs
    return _text(model, length)
