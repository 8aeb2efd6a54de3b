"""kvhal restores a long prompt's KV cache in place of recomputing it. See docs/python-api.md.

The names below are loaded on first use, so that the command line starts without torch.
"""

import importlib
from typing import TYPE_CHECKING

from kvhal.errors import SetupError

if TYPE_CHECKING:
    from kvhal.cache import Cache
    from kvhal.engine.fingerprint import fingerprint
    from kvhal.engine.group import Group
    from kvhal.engine.keys import Media, Prompt
    from kvhal.engine.shard import Result, Shard
    from kvhal.engine.tensors import TensorStore as TensorStore

__all__ = ["Cache", "Group", "Media", "Prompt", "Result", "SetupError", "Shard", "TensorStore", "fingerprint"]

_MODULES = {
    "Cache": "cache",
    "Group": "engine.group",
    "Media": "engine.keys",
    "Prompt": "engine.keys",
    "Result": "engine.shard",
    "Shard": "engine.shard",
    "TensorStore": "engine.tensors",
    "fingerprint": "engine.fingerprint",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'kvhal' has no attribute {name!r}")
        return getattr(importlib.import_module(f"kvhal.{_MODULES[name]}"), name)
