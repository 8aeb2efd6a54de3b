"""Knows when vLLM's own prefix cache may hold blocks that other weights computed.

Its hashes cover an adapter's name but not its bytes, and nothing of the model. So it goes on serving the
blocks of weights that have been replaced, and no KV that follows from those may be saved.
"""

import logging
from typing import Any

from vllm.v1.core import kv_cache_utils

log = logging.getLogger(__name__)

_EVERY_REQUEST = "every request"


class Origins:
    def __init__(self) -> None:
        self._weights: dict[str, str | None] = {}
        """By `_label`, the identity of the weights behind its blocks. None if they are mixed or unknown."""

    def note_adapter(self, request: Any, identity: str | None) -> None:
        """`identity` is None if the adapter that computes the request is unknown."""
        if identity is None or self._weights.setdefault(_label(request), identity) != identity:
            self._doubt(_label(request), f"adapter {request.lora_request.lora_name!r} may have been replaced")

    def note_failed_reset(self) -> None:
        self._doubt(_EVERY_REQUEST, "it was not emptied with kvhal's reset")

    def clear(self) -> None:
        """Call it when vLLM holds no block, and no request that was described could still leave one."""
        self._weights.clear()

    def in_doubt(self, request: Any) -> bool:
        return _EVERY_REQUEST in self._weights or self._weights.get(_label(request), "") is None

    def _doubt(self, label: str, reason: str) -> None:
        if self._weights.get(label, "") is not None:
            log.warning("Until vLLM's prefix cache is reset, its own hits are not saved, because %s", reason)
        self._weights[label] = None


def _label(request: Any) -> str:
    """What vLLM's hashes cover of the request's adapter: its name, and in later releases its path."""
    if keys_of := getattr(kv_cache_utils, "_gen_lora_extra_hash_keys", None):
        return repr(keys_of(request))
    return repr(request.lora_request and request.lora_request.lora_name)
