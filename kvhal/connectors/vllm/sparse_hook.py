"""The attention backends that have a sparse form, as vLLM's registry finds them, and the engines refused.

Plug-ins load before an engine's settings are known, so each name here is resolved only when vLLM asks for it.
Unless that engine's connector has `sparse` set, the answer is vLLM's own class.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from kvhal.connectors.vllm.versions import GroupInfo, fails_loads_by_request, installed_version
from kvhal.errors import SetupError

ADAPTERS = {
    "CPU_ATTN": "sparse_cpu.SparseCpuBackend",
    "CPU_MLA": "sparse_mla.SparseMlaBackend",
    "FLASH_ATTN": "sparse_flash.SparseFlashBackend",
}


def register_backends() -> None:
    """A backend that another plug-in has replaced stays that plug-in's."""
    try:
        if not fails_loads_by_request():  # The connector refuses sparse attention there.
            return
    except ImportError:  # A release that the connector refuses.
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    for name in ADAPTERS:
        if (backend := AttentionBackendEnum.__members__.get(name)) and not backend.is_overridden():
            register_backend(backend, f"{__name__}.{name}")


def __getattr__(name: str) -> Any:
    if name not in ADAPTERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    path = f"{__package__}.{ADAPTERS[name]}" if _is_wanted() else AttentionBackendEnum[name].value
    module, _, attribute = path.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def _is_wanted() -> bool:
    from vllm.config import get_current_vllm_config_or_none

    transfer = getattr(config := get_current_vllm_config_or_none(), "kv_transfer_config", None)
    if transfer is None or transfer.kv_connector != "KVHalConnector":
        return False
    from kvhal.config.settings import resolve

    try:
        settings = resolve(transfer.kv_connector_extra_config or {}, "kv_connector_extra_config").settings
    except SetupError:  # The connector reports it.
        return False
    if settings.sparse is not None:
        check_engine(config)  # Before the weights are loaded.
    return settings.sparse is not None


def refuse(reason: str, instead: str = "") -> SetupError:
    return SetupError(f"sparse is set, but {reason}; {instead and instead + ', or '}set sparse to null")


def check_connector(config: Any, groups: Sequence[GroupInfo], beside_other_connectors: bool) -> None:
    check_engine(config)
    if beside_other_connectors:
        raise refuse(
            "another connector could hand KV that was computed under sparse attention to a dense engine",
            "use KVHalConnector alone",
        )
    if len(groups) > 1 or groups[0].window_tokens is not None:
        raise refuse("it does not support a model with sliding-window or recurrent layers")


def check_engine(config: Any) -> None:
    parallel, model = config.parallel_config, config.model_config
    if (device_type := config.device_config.device_type) == "npu":
        raise refuse("vLLM-Ascend takes its attention from a fixed table, and has no hook for a plug-in")
    if device_type not in ("cpu", "cuda"):
        raise refuse(f"kvhal has no sparse attention for vLLM's {device_type} platform")
    if not fails_loads_by_request():
        raise refuse(f"vLLM {installed_version()} is too old for it", "use 0.32 or later")
    for used, what in (
        (config.speculative_config is not None, "speculative decoding"),
        (parallel.decode_context_parallel_size > 1, "decode context parallelism"),
        (getattr(parallel, "use_ubatching", False), "dual-batch overlap"),
        (getattr(model, "enable_sleep_mode", False), "sleep mode"),
        (config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16"), "a quantised KV cache"),
    ):
        if used:
            raise refuse(f"it does not support {what}", "start without that")
    for used, what in (
        (model.is_encoder_decoder, "an encoder and a decoder"),
        (getattr(model, "is_mm_prefix_lm", False), "bidirectional attention over media"),
        (getattr(model, "rswa_window", None), "a reference sliding window"),
    ):
        if used:
            raise refuse(f"it does not support a model with {what}")
