"""Everything about an engine that decides the bytes of its KV. vLLM's own hashes say nothing of the model."""

import hashlib
import logging
import os
import platform
import re
import secrets
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from kvhal.config import Settings
from kvhal.connectors.model_config import plain, rope_may_depend_on_length
from kvhal.connectors.vllm.versions import GroupInfo, installed_version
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


def model_identity(config: Any, groups: Sequence[GroupInfo], device: Device, settings: Settings) -> str:
    model, speculative = config.model_config, config.speculative_config
    draft = speculative and speculative.draft_model_config
    layers = config.compilation_config.static_forward_context
    identity = {
        "model": _model(config, model, settings),
        "draft": draft and draft is not model and [speculative.method, _model(config, draft, settings)],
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
    if reason := _why_not_shareable(config):
        log.warning("Entries stay private to this run of the engine, because %s", reason)
        identity["run"] = secrets.token_hex(16)
    return hashlib.sha256(canonical(plain(identity))).hexdigest()


def shard_name(config: Any, replicas: int) -> str:
    parallel = config.parallel_config
    stage, rank = divmod(parallel.rank % parallel.world_size, parallel.tensor_parallel_size)
    shards, stages = parallel.tensor_parallel_size // replicas, parallel.pipeline_parallel_size
    return f"tp {rank // replicas + 1}/{shards}, pp {stage + 1}/{stages}"


def local_folder(name: str, revision: str | None, download_dir: str | None, markers: Sequence[str]) -> Path:
    """Where a model or adapter that vLLM has loaded lies on this host. Nothing is downloaded."""
    if os.path.exists(path := os.path.expanduser(name)):
        return Path(path)
    from huggingface_hub import try_to_load_from_cache
    from vllm import envs

    try:
        if envs.VLLM_USE_MODELSCOPE:
            from modelscope import snapshot_download

            return Path(
                snapshot_download(name, revision=revision, cache_dir=download_dir, local_files_only=True)
            )
        for marker in markers:
            if isinstance(file := try_to_load_from_cache(name, marker, download_dir, revision), str):
                return Path(file).parent
    except Exception as error:
        raise SetupError(f"{name} is neither a folder nor a downloaded model ({error})") from error
    raise SetupError(f"{name} is neither a folder nor a downloaded model")


def _model(config: Any, model: Any, settings: Settings) -> dict[str, object]:
    described = plain(model.hf_config)
    length = model.max_model_len if rope_may_depend_on_length(described) else None
    return {"config": described, "max_model_len": length, "weights": _weights(config, model, settings)}


def _weights(config: Any, model: Any, settings: Settings) -> object:
    load_format = str(config.load_config.load_format).lower()
    if load_format == "dummy":
        return ["dummy", model.seed]
    try:
        if not _FROM_FILES.fullmatch(load_format):
            raise SetupError(f"load format {load_format} does not read them from the model's folder")
        markers = ("model.safetensors.index.json", "model.safetensors", "config.json", "params.json")
        folder = local_folder(
            model.model_weights or model.model, model.revision, config.load_config.download_dir, markers
        )
        processors = sorted(folder.glob("*processor_config.json")) if folder.is_dir() else []
        return [fingerprint(folder), *(hashlib.sha256(file.read_bytes()).hexdigest() for file in processors)]
    except SetupError as error:
        if settings.namespace:
            log.warning("The weights are identified only by the namespace %r: %s", settings.namespace, error)
            return None
        if settings.shares_entries:
            raise SetupError(
                f"the weights cannot be identified, so stored KV could reach another model: {error}. Set "
                "namespace to a text that you change whenever the weights change."
            ) from None
        return secrets.token_hex(16)


def _why_not_shareable(config: Any) -> str | None:
    if getattr(config.cache_config, "calculate_kv_scales", False):
        return "calculate_kv_scales gives each run fp8 scales of its own"
    if getattr(config, "weight_transfer_config", None) is not None:
        return "weight_transfer_config lets its weights change"
    return None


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
