"""Everything about an engine that decides the bytes of its KV. vLLM's own hashes say nothing of the model."""

import contextlib
import hashlib
import logging
import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from itertools import zip_longest
from typing import Any

import torch

from kvhal.config import Settings
from kvhal.connectors.model_config import plain, rope_may_depend_on_length
from kvhal.connectors.vllm.files import PROCESSOR_CONFIGS, Checkpoint, find_checkpoint
from kvhal.connectors.vllm.versions import GroupInfo, configured_ns, installed_version
from kvhal.engine.fingerprint import fingerprint
from kvhal.errors import SetupError
from kvhal.format.keys import canonical
from kvhal.hal import Device
from kvhal.sparse import VERSION as SPARSE_VERSION

log = logging.getLogger(__name__)

# The load formats that read the weight files in the model's folder.
_FROM_FILES = re.compile(
    r"auto|hf|mistral|pt|npcache|gguf|bitsandbytes|instanttensor|sharded_state|.*safetensors|runai.*"
)
_LAYOUT_VARIABLE = re.compile(r"VLLM_.*(LAYOUT|_NZ|INVARIANT).*")
_SETTINGS = {
    "model_config": ("dtype", "quantization", "quantization_config", "disable_sliding_window", "use_mla"),
    "cache_config": (
        "cache_dtype",
        "kv_cache_dtype_skip_layers",
        "mamba_cache_dtype",
        "mamba_ssm_cache_dtype",
    ),
    "lora_config": ("lora_dtype", "target_modules", "enable_tower_connector_lora"),
    "parallel_config": (
        "tensor_parallel_size",
        "decode_context_parallel_size",
        "cp_kv_cache_interleave_size",
    ),
}
_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")


class _PrivateError(Exception):
    """Says why no other run of an engine may share this one's entries."""


def loaded_weights(config: Any, settings: Settings) -> list[object]:
    """Identifies the weights of the model and of any draft. Empty if entries must stay private."""
    try:
        weights = [_weights(config, model, settings) for model in _models(config)]
        if getattr(config.cache_config, "calculate_kv_scales", False):
            raise _PrivateError("calculate_kv_scales gives each run fp8 scales of its own")
        if getattr(config, "weight_transfer_config", None) is not None:
            raise _PrivateError("weight_transfer_config lets its weights change")
    except _PrivateError as reason:
        log.warning("Entries stay private to this run of the engine, because %s", reason)
        return []
    return weights


def model_identity(
    config: Any, groups: Sequence[GroupInfo], device: Device, settings: Settings, weights: Sequence[object]
) -> str:
    """`weights` is the result of `loaded_weights`."""
    model, speculative = config.model_config, config.speculative_config
    draft = speculative and speculative.draft_model_config
    described, *drafts = (_described(*pair) for pair in zip_longest(_models(config), weights))
    layers = config.compilation_config.static_forward_context
    identity = {
        "model": described,
        "draft": draft and draft is not model and [speculative.method, *drafts],
        "settings": {part: _chosen(getattr(config, part), names) for part, names in _SETTINGS.items()},
        "media": _chosen(model.multimodal_config, _MEDIA_SETTINGS),
        "layers": [
            [[name, spec, _backend(layers.get(name))] for name, spec in group.specs.items()]
            for group in groups
        ],
        # Shapes do not show how a backend packs a block, which may change with any of these.
        "software": [installed_version(), _plugin_versions(), config.additional_config],
        "variables": {name: value for name, value in os.environ.items() if _LAYOUT_VARIABLE.fullmatch(name)},
        "platform": [device.platform, _instruction_set() if device.torch_type == "cpu" else None],
    }
    if settings.sparse is not None:  # A prompt may hit generated tokens, so no entry is safe for others.
        identity["sparse"] = [SPARSE_VERSION, settings.sparse.budget_tokens]
    if not weights:  # The same on every rank, so that those with equal KV still keep one copy.
        identity["run"] = [config.instance_id, config.kv_transfer_config.engine_id]
    return hashlib.sha256(canonical(plain(identity))).hexdigest()


def shard_name(config: Any, replicas: int) -> str:
    parallel = config.parallel_config
    stage, rank = divmod(parallel.rank % parallel.world_size, parallel.tensor_parallel_size)
    shards, stages = parallel.tensor_parallel_size // replicas, parallel.pipeline_parallel_size
    return f"tp {rank // replicas + 1}/{shards}, pp {stage + 1}/{stages}"


def _models(config: Any) -> list[Any]:
    model = config.model_config
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return [model, draft] if draft and draft is not model else [model]


def _described(model: Any, weights: object) -> dict[str, object]:
    described = plain(model.hf_config)
    length = model.max_model_len if rope_may_depend_on_length(described) else None
    return {"config": described, "max_model_len": length, "weights": weights}


def _weights(config: Any, model: Any, settings: Settings) -> object:
    load_format = str(config.load_config.load_format).lower()
    if load_format == "dummy":
        return ["dummy", model.seed]
    try:
        if not _FROM_FILES.fullmatch(load_format):
            raise SetupError(f"load format {load_format} does not read them from the model's folder")
        revision = getattr(model.revision, "resolved", model.revision)  # The commit, if vLLM has pinned one.
        name = getattr(model, "model_weights", None) or model.model
        found = find_checkpoint(name, revision, config.load_config.download_dir)
        try:
            processors = [file.read_bytes() for file in sorted(found.folder.glob(PROCESSOR_CONFIGS))]
            return [fingerprint(found.folder), *(hashlib.sha256(text).hexdigest() for text in processors)]
        finally:  # After the read, to see a change during it, or one that made it fail.
            _require_unchanged(config, model, found)
    except SetupError as error:
        if settings.namespace:
            log.warning("The weights are identified only by the namespace %r: %s", settings.namespace, error)
            return None
        if settings.shares_entries:
            raise SetupError(
                f"the weights cannot be identified, so stored KV could reach another model: {error}. Set "
                "namespace to a text that you change whenever the weights change."
            ) from None
        raise _PrivateError(f"its weights cannot be identified: {error}") from None


def _require_unchanged(config: Any, model: Any, found: Checkpoint) -> None:
    if found.folder.name == getattr(model.hf_config, "_commit_hash", None):
        found = found._replace(ref=None)  # The branch led to the same commit when vLLM was configured.
    with contextlib.suppress(OSError):
        if found.last_change_ns() < configured_ns(config):
            return
    raise _PrivateError(f"{found.folder} changed while the engine started, so vLLM may hold other weights")


def _chosen(section: object, names: Sequence[str]) -> dict[str, object]:
    return {name: value for name in names if (value := getattr(section, name, None)) is not None}


def _backend(layer: Any) -> str | None:
    return layer.get_attn_backend().__qualname__ if hasattr(layer, "get_attn_backend") else None


def _plugin_versions() -> list[str]:
    points = metadata.entry_points(group="vllm.platform_plugins")
    return sorted({f"{point.dist.name} {point.dist.version}" for point in points if point.dist})


def _instruction_set() -> list[object]:
    tiles = getattr(torch.cpu, "_is_amx_tile_supported", lambda: None)()
    return [platform.machine(), torch.backends.cpu.get_cpu_capability(), tiles]
