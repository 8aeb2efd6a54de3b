"""What each layer of a model keeps on one rank, as vLLM lays it out, from the model's configuration.

A configuration does not say which of its keys matter to the cache, so only listed model types are worked out.
A key may be missing only where `_DEFAULTS` has the value that Transformers would fill in.
"""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvhal.errors import SetupError

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
KV_DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1, "fp8_ds_mla": 1}

_MLA = ("deepseek_v2", "deepseek_v3", "kimi_k2", "deepseek_v32", "glm_moe_dsa")
_GEMMA = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_ONE_KV_HEAD_EACH: dict[str, object] = {"num_key_value_heads": None, "head_dim": None}
_DEFAULTS: dict[str, dict[str, object]] = {
    **dict.fromkeys(("llama", "phi3", "granite", "granitemoehybrid"), _ONE_KV_HEAD_EACH),
    **{name: {"head_dim": None} for name in ("mixtral", "qwen2", "qwen2_moe", "qwen3_moe")},
    **{name: {"head_dim": None} for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe")},
    **{name: {} for name in ("qwen3", "qwen3_vl", "qwen3_next", "qwen3_5", "qwen3_5_moe", "nemotron_h")},
    **{name: {} for name in ("glm4_moe", *_MLA)},
    "mistral": {"head_dim": None, "sliding_window": 4096},
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3": _GEMMA | {"sliding_window_pattern": 6},
    "gpt_oss": {"sliding_window_pattern": 2},
}
MODEL_TYPES = sorted(_DEFAULTS)

_FULL, _WINDOW, _STATE = "full attention", "sliding window", "recurrent state"
_KINDS = {"full_attention": _FULL, "attention": _FULL, "*": _FULL, "sliding_attention": _WINDOW}
_KINDS |= {"linear_attention": _STATE, "mamba": _STATE, "M": _STATE}
_KEEP_NOTHING = ("mlp", "moe", "-", "E")
_MOST_LAYERS = 4096


class Layers(NamedTuple):
    """The layers of one kind."""

    kind: str
    layers: int
    token_bytes: int = 0
    """The bytes that one token takes in all of these layers, on one rank."""
    state_bytes: int = 0
    window_tokens: int | None = None
    """The window that a restore needs, as in `Group.window_tokens`."""


class Architecture(NamedTuple):
    model_type: str
    attention: str
    kv_dtype: str
    kinds: list[Layers]
    replicas: int
    """How many ranks share one record."""
    block_tokens: int
    """vLLM's default block size on a GPU, before a recurrent state raises it."""


class _Config:
    def __init__(self, values: Mapping[str, Any], tp: int) -> None:
        self.values, self.tp = values, tp

    def number(self, key: str, otherwise: int | None = None, least: int = 1) -> int:
        """`otherwise` stands in for a null."""
        if key not in self.values:
            raise SetupError(f"the model's configuration has no {key}, so its size cannot be worked out")
        value = otherwise if self.values[key] is None else self.values[key]
        if type(value) is not int or not least <= value < 1 << 31:
            raise SetupError(f"{key} in the model's configuration is {reprlib.repr(value)}, not a count")
        return value

    def per_rank(self, key: str) -> int:
        if (count := self.number(key)) % self.tp:
            raise SetupError(f"--tp is {self.tp}, which does not divide the model's {key}, {count}")
        return count // self.tp


def describe(
    whole: Mapping[str, Any], tp: int, dtype: str, kv_dtype: str, model_type: str | None = None
) -> Architecture:
    """Raises `SetupError` rather than guess."""
    text = inner if isinstance(inner := whole.get("text_config"), dict) else whole
    model_type = model_type or str(text.get("model_type") or whole.get("model_type")).removesuffix("_text")
    if model_type not in _DEFAULTS:
        raise SetupError(
            f"the cache layout of model type {reprlib.repr(model_type)} is not known. If it is that of one "
            f"of these, give --model-type: {', '.join(MODEL_TYPES)}"
        )
    for key in ("is_encoder_decoder", "use_sliding_window", "num_kv_shared_layers", "attention_chunk_size"):
        if text.get(key) or whole.get(key):
            raise SetupError(f"the model's configuration sets {key}, whose cache layout is not known")
    if kv_dtype == "auto" and _quantises_kv(whole.get("quantization_config")):
        raise SetupError("the model's quantization_config covers the KV cache; give its type with --kv-dtype")
    config = _Config(_DEFAULTS[model_type] | dict(text), tp)
    config.per_rank("num_attention_heads")
    kv_dtype = dtype if kv_dtype == "auto" else kv_dtype
    if model_type in _MLA:
        return _describe_mla(config, model_type, kv_dtype)
    if kv_dtype == "fp8_ds_mla" or "kv_lora_rank" in text:
        raise SetupError(f"kv_lora_rank and fp8_ds_mla belong to MLA, which {model_type} does not have")
    return _describe_mha(config, model_type, dtype, kv_dtype)


def _describe_mha(config: _Config, model_type: str, dtype: str, kv_dtype: str) -> Architecture:
    heads = config.number("num_attention_heads")
    kv_heads = config.number("num_key_value_heads", heads)
    if max(kv_heads, config.tp) % min(kv_heads, config.tp):
        raise SetupError(f"--tp is {config.tp}, over which the model's {kv_heads} KV heads cannot be spread")
    derived = _DEFAULTS[model_type].get("head_dim", 0) is None
    head_size = config.number("head_dim", config.number("hidden_size") // heads if derived else None)
    layer_bytes = 2 * max(kv_heads // config.tp, 1) * head_size * (DTYPE_BYTES | KV_DTYPE_BYTES)[kv_dtype]
    found, kinds = _layer_kinds(config, model_type), []
    if count := found.count(_FULL):
        kinds.append(Layers(_FULL, count, count * layer_bytes))
    if count := found.count(_WINDOW):
        kinds.append(
            Layers(_WINDOW, count, count * layer_bytes, 0, max(config.number("sliding_window") - 1, 1))
        )
    if not kinds:
        raise SetupError("the model has no attention layer, so its cache layout is not known")
    if count := found.count(_STATE):
        kinds.append(
            Layers(_STATE, count, 0, count * _state_bytes(config, model_type, DTYPE_BYTES[dtype]), 1)
        )
    replicas = 1 if _STATE in found else max(config.tp // kv_heads, 1)
    return Architecture(model_type, "MHA" if kv_heads == heads else "GQA", kv_dtype, kinds, replicas, 16)


def _layer_kinds(config: _Config, model_type: str) -> list[str]:
    values = config.values
    names = (
        values.get("layer_types") or values.get("layers_block_type") or values.get("hybrid_override_pattern")
    )
    if isinstance(names, list | str):
        if unknown := [name for name in map(str, names) if name not in (*_KINDS, *_KEEP_NOTHING)]:
            raise SetupError(
                f"the model has {reprlib.repr(unknown[0])} layers, whose cache layout is not known"
            )
        # Some types leave the number out, and count the list.
        if len(names) != values.get("num_hidden_layers", len(names)):
            raise SetupError(f"the model's configuration lists {len(names)} layers, not num_hidden_layers")
        return [_KINDS[name] for name in names if name in _KINDS]
    layers = _layers(config)
    if model_type in ("nemotron_h", "granitemoehybrid"):
        raise SetupError("the model's configuration does not list its layers' types")
    if model_type == "qwen3_next" or model_type.startswith("qwen3_5"):
        period, other = config.number("full_attention_interval"), _STATE
    elif "sliding_window_pattern" in values:
        period, other = config.number("sliding_window_pattern"), _WINDOW
    else:  # Qwen's configurations give a window that they do not use.
        windowed = values.get("sliding_window") and not model_type.startswith("qwen")
        return [_WINDOW if windowed else _FULL] * layers
    return [other if (layer + 1) % period else _FULL for layer in range(layers)]


def _state_bytes(config: _Config, model_type: str, item_bytes: int) -> int:
    """One layer's recurrent state: the last inputs of its convolution, and a matrix for each head."""
    if model_type == "granitemoehybrid":
        keys = ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv")
        matrix_dtype = None
    elif model_type == "nemotron_h":
        keys = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
        matrix_dtype = config.values.get("mamba_ssm_cache_dtype", "float32")
    else:
        keys = (
            *("linear_num_value_heads", "linear_value_head_dim"),
            *("linear_num_key_heads", "linear_key_head_dim", "linear_conv_kernel_dim"),
        )
        matrix_dtype = config.values.get("mamba_ssm_dtype") if model_type.startswith("qwen3_5") else None
    if matrix_dtype not in (None, *DTYPE_BYTES):
        raise SetupError(
            f"the model keeps its state as {reprlib.repr(matrix_dtype)}, whose size is not known"
        )
    _, head_size, groups, state_size, kernel = map(config.number, keys)
    channels = config.per_rank(keys[0]) * head_size
    groups = 1 if groups == 1 else config.per_rank(keys[2])  # A single group is copied to every rank.
    matrix_bytes = DTYPE_BYTES[matrix_dtype] if matrix_dtype else item_bytes
    convolution_bytes = (channels + 2 * groups * state_size) * (kernel - 1) * item_bytes
    return convolution_bytes + channels * state_size * matrix_bytes


def _describe_mla(config: _Config, model_type: str, kv_dtype: str) -> Architecture:
    """Every rank holds the whole latent, and the indexer's keys: fp8, with a float32 scale for each 128."""
    layers, indexed = _layers(config), "index_topk" in config.values
    latent, rope = config.number("kv_lora_rank"), config.number("qk_rope_head_dim", least=0)
    if indexed and kv_dtype.startswith("fp8"):
        kv_dtype = "fp8_ds_mla"  # What vLLM's FlashMLA backend makes of any fp8.
    if kv_dtype == "fp8_ds_mla":
        token_bytes = layers * (_scaled_fp8_bytes(latent) + 2 * rope)
    else:
        token_bytes = layers * (latent + rope) * (DTYPE_BYTES | KV_DTYPE_BYTES)[kv_dtype]
    if indexed:
        token_bytes += _indexers(config, layers) * _scaled_fp8_bytes(config.number("index_head_dim"))
    attention, block_tokens = ("MLA with an indexer", 64) if indexed else ("MLA", 16)
    return Architecture(
        model_type, attention, kv_dtype, [Layers(_FULL, layers, token_bytes)], config.tp, block_tokens
    )


def _indexers(config: _Config, layers: int) -> int:
    """How many layers have an indexer. The others reuse an earlier one's choice of tokens."""
    if isinstance(pattern := config.values.get("index_topk_pattern"), list | str):
        return layers - list(pattern[:layers]).count("S")
    sharing = _Config({"index_topk_freq": 1, "index_skip_topk_offset": 2, **config.values}, config.tp)
    period, offset = sharing.number("index_topk_freq"), sharing.number("index_skip_topk_offset", least=0)
    return sum(max(layer - offset + 1, 0) % period == 0 for layer in range(layers))


def _scaled_fp8_bytes(size: int) -> int:
    return size + 4 * math.ceil(size / 128)


def _layers(config: _Config) -> int:
    if (layers := config.number("num_hidden_layers")) > _MOST_LAYERS:
        raise SetupError(
            f"num_hidden_layers in the model's configuration is {layers}; the limit is {_MOST_LAYERS}"
        )
    return layers


def _quantises_kv(settings: object) -> bool:
    if not isinstance(settings, dict):
        return False
    named = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    return bool(named) or _quantises_kv(settings.get("quantization"))
