"""`KVHalConnector`, for vLLM and vLLM-Ascend. It patches nothing.

vLLM imports this module in every process to run `register`, so the connector itself loads on first use.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvhal.connectors.vllm.connector import KVHalConnector

__all__ = ["KVHalConnector"]


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from kvhal.connectors.vllm.sparse_hook import register_backends

    register_backends()
    with contextlib.suppress(ValueError):  # Already registered: plug-ins may be loaded more than once.
        KVConnectorFactory.register_connector("KVHalConnector", __name__, "KVHalConnector")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "KVHalConnector":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from kvhal.connectors.vllm import versions

        versions.require_supported()  # Before the import, which an older release fails with no useful word.
        module = "connector" if versions.carries_worker_reports() else "legacy"
        return importlib.import_module(f"{__name__}.{module}").KVHalConnector
