"""Shrinking a transformers configuration, by the names that most of them give their sizes."""

import dataclasses
import re
from enum import Enum
from typing import Any

from transformers import PreTrainedConfig

VOCABULARY = 64


class Shrink(Enum):
    """How much to shrink. Sizes depend on each other in ways that names do not show, so the first may not build."""

    ALL = "all"
    #: Heads keep their default widths, on which rotary embeddings may depend.
    KEEP_HEADS = "keep heads"
    #: Only the numbers of layers, experts and tokens.
    KEEP_WIDTHS = "keep widths"


# Each pattern must match a setting's whole name, and the first that does counts.
_COUNTS = {
    r".*vocab_size.*": VOCABULARY,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth|num_blocks": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k(_experts)?|num_selected_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"max_(source|target)_positions": 32,
    r"(mamba_)?chunk_size": 4,
}
_WIDTHS = {
    r"hidden_(size|dim)|d_model|n_embd|d_embed|dim|emb(ed|edding)?_(dim|size)|word_embed_proj_dim": 32,
    r"(in|out)put_embedding_size|pooler_hidden_size|attention_hidden_size|lru_width": 32,
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|d_ff|dff|n_inner|d_inner).*": 48,
    r".*lora_rank|hidden_size_per_layer_input": 16,
    r"(mamba_)?(num|n)_(\w+_)?heads?|(en|de)coder_(\w+_)?heads": 2,
    r"image_size": 64,
    r"num_conv_pos_embedding(s|_groups)": 4,
}
_HEAD_WIDTHS = {
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"mamba_(d_head|head_dim)": 32,
    r".*head_(dim|size)|d_kv|d_head|kv_channels": 16,
    r"(mamba_|ssm_)?(d_state|state_size)": 8,
    r"(mamba_)?n_?groups": 1,
}
# Defaults leave these to a checkpoint, or to be derived from sizes that are then shrunk.
_MAY_BE_MISSING = re.compile(r"vocab_size|head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts")
#: By model type, the settings that the patterns do not get right.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "dory": {"use_cache": False},
    "dots1": {"n_shared_experts": 1},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 1},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "efficientnet": {"width_coefficient": 0.5, "depth_coefficient": 0.5, "hidden_dim": 640},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"expand": 1},
    "perceiver": {"d_latents": 32, "num_latents": 8, "num_self_attends_per_block": 1},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "is_decoder": False},
    "xmod": {"default_language": "en_XX"},
}
# What is random in training cannot be compared with a second run.
_RANDOM = re.compile(r".*(drop|jitter|noise|mask_time_prob|mask_feature_prob).*")
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_KINDS_OF_LAYER = ("layer_types", "layers_block_type", "mlp_layer_types")


def _smaller(name: str, value: Any, sizes: dict[str, int]) -> Any:
    """Return the value that the setting `name` gets in place of `value`."""
    if type(value) is float and _RANDOM.fullmatch(name):
        return 0.0
    if name.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCABULARY:
        return VOCABULARY - 1 - value % 7
    if name == "conv_dim" and isinstance(value, (list, tuple)):
        return [16] * len(value)
    if name == "depths" and isinstance(value, (list, tuple)):
        return [min(depth, 2) for depth in value]
    size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)
    if size is None:
        return value
    if value is None and _MAY_BE_MISSING.fullmatch(name):
        return size
    if name.endswith("heads") and isinstance(value, (list, tuple)):  # One for each stage.
        return [min(size, heads) for heads in value]
    return min(size, value) if type(value) is int else value


def _layers_to_keep(config: PreTrainedConfig, layers: int) -> list[int]:
    """Return the numbers of two or more of the default's `layers`, among which is one of each kind."""
    lists = [getattr(config, name, None) for name in _KINDS_OF_LAYER]
    lists = [kinds for kinds in lists if isinstance(kinds, (list, tuple)) and len(kinds) == layers]
    first_of_kind: dict[tuple[Any, ...], int] = {}
    for number in range(layers):
        first_of_kind.setdefault(tuple(kinds[number] for kinds in lists), number)
    return sorted({*first_of_kind.values(), layers - 1})


def _settings(default: PreTrainedConfig, shrink: Shrink) -> dict[str, Any]:
    """Return the arguments that make a smaller form of `default`."""
    sizes = dict(_COUNTS)
    if shrink is not Shrink.KEEP_WIDTHS:
        sizes |= _WIDTHS
    if shrink is Shrink.ALL:
        sizes |= _HEAD_WIDTHS
    layer_count = next((name for name in _LAYER_COUNTS if type(vars(default).get(name)) is int), None)
    layers = vars(default).get(layer_count or "", 0)
    kept_layers = _layers_to_keep(default, layers) if layers > 2 else []

    settings = {}
    for field in dataclasses.fields(default):
        value = vars(default).get(field.name)
        if isinstance(value, PreTrainedConfig):
            settings[field.name] = type(value)(**_settings(value, shrink))
        elif kept_layers and field.name == layer_count:
            settings[field.name] = len(kept_layers)
        elif kept_layers and isinstance(value, (list, tuple)) and len(value) == layers > 4:
            settings[field.name] = [value[number] for number in kept_layers]
        elif (smaller := _smaller(field.name, value, sizes)) != value:
            settings[field.name] = smaller
    return settings | _EXCEPTIONS.get(default.model_type, {})


def tiny_config(config_class: type[PreTrainedConfig], shrink: Shrink) -> PreTrainedConfig:
    """Return a small configuration that has every kind of layer that the default one has."""
    config = config_class(**_settings(config_class(), shrink))
    # Some defaults leave these to a checkpoint.
    for name in ("pad_token_id", "decoder_start_token_id"):
        if getattr(config, name, None) is None:
            setattr(config, name, 0)
    return config
