"""Fixes what a connector's keys take from the machine and from other packages, so that they are the same
everywhere. Nothing of kvhal's is replaced."""

import json
import os
import platform
from importlib import metadata

import torch
from transformers import LlamaConfig

from tests.released.snapshots import INPUTS

VERSIONS = {"transformers": "5.19.0", "vllm": "0.32.0+cpu"}


def pin_machine(patch):
    version, entry_points = metadata.version, metadata.entry_points
    patch.setattr(metadata, "version", lambda name: VERSIONS.get(name) or version(name))
    patch.setattr(
        metadata,
        "entry_points",
        lambda **query: [] if query.get("group") == "vllm.platform_plugins" else entry_points(**query),
    )
    patch.setattr(platform, "machine", lambda: "x86_64")
    patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    patch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False, raising=False)
    for name in list(os.environ):
        if name.startswith("VLLM_") and any(word in name for word in ("LAYOUT", "_NZ", "INVARIANT")):
            patch.delenv(name)


def pin_model_config(patch):
    """Each release of Transformers adds defaults of its own. Entries that no key may depend on are kept."""
    names = {"_name_or_path", "transformers_version", "use_cache"}
    written, to_dict = json.loads((INPUTS / "model/config.json").read_text()), LlamaConfig.to_dict
    patch.setattr(
        LlamaConfig,
        "to_dict",
        lambda config: written | {name: value for name, value in to_dict(config).items() if name in names},
    )
