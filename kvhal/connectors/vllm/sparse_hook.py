"""Where vLLM's attention-backend registry finds the backends that have a sparse form.

Plug-ins load before an engine's settings are known, so each name here is resolved only when vLLM asks for it.
Unless that engine's connector has `sparse` set, the answer is vLLM's own class.
"""

import importlib
from typing import Any

from kvhal.errors import SetupError

ADAPTERS = {
    "CPU_ATTN": "sparse_cpu.SparseCpuBackend",
    "CPU_MLA": "sparse_mla.SparseMlaBackend",
    "FLASH_ATTN": "sparse_flash.SparseFlashBackend",
}


def register_backends() -> None:
    """A backend that another plug-in has replaced stays that plug-in's."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # A release that the connector refuses.
        return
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
        if (
            resolve(transfer.kv_connector_extra_config or {}, "kv_connector_extra_config").settings.sparse
            is None
        ):
            return False
    except SetupError:  # The connector reports it.
        return False
    from kvhal.connectors.vllm.sparse import check_engine

    check_engine(config)  # Before the weights are loaded.
    return True
