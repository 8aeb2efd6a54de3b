"""The simulation's groups, as the installed vLLM describes them to its scheduler."""

import copy

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers

from tests.connectors.vllm_simulation.rank import BLOCK

HAS_MANAGERS = hasattr(specs, "KVCacheGroup")
"""From 0.35 a group names the manager of its blocks. Before, the class of its specs did."""


def kv_cache_config(groups, blocks, replicas):
    make = _with_manager if HAS_MANAGERS else _with_specs
    vllm_groups = [
        make(group, {f"group{number}.layers.{at}.attn": layer for at, layer in enumerate(group.layers)})
        for number, group in enumerate(groups)
    ]
    return specs.KVCacheConfig(blocks, [], vllm_groups, hash_block_size=BLOCK, kv_tp_replicas=replicas)


def for_scheduler(config):
    return (
        copy.deepcopy(config) if HAS_MANAGERS else kv_cache_utils.generate_scheduler_kv_cache_config([config])
    )


def _state(size):
    return {"block_size": BLOCK, "shapes": ((BLOCK * size,),), "dtypes": (torch.uint8,)}


def _rows(group, size, row_tokens):
    shape = {"block_size": group.block, "num_kv_heads": 1, "dtype": torch.uint8}
    return shape | {"head_size": size, "head_size_v": 0, "tokens_per_state": row_tokens}


def _with_manager(group, layers):
    def describe(size, row_tokens):
        if group.recurrent:
            return managers.MambaManager.layer_config(
                specs.MambaSpec(**_state(size)), enable_prefix_caching=True
            )
        spec = specs.MLAAttentionSpec(**_rows(group, size, row_tokens))
        if group.ring:
            return managers.CircularBufferManager.layer_config(spec)
        if group.local:
            return managers.ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=group.window)
        if group.window:
            fields = {"sliding_window": group.window, "bounded_replay": group.replayed}
            return managers.SlidingWindowManager.layer_config(spec, **fields)
        return managers.FullAttentionManager.layer_config(spec)

    return specs.KVCacheGroup.from_layers({name: describe(*layer) for name, layer in layers.items()})


def _with_specs(group, layers):
    def describe(size, row_tokens):
        shape = {"block_size": BLOCK, "num_kv_heads": 1, "dtype": torch.uint8}
        if group.recurrent:
            return specs.MambaSpec(**_state(size), mamba_cache_mode="align")
        if group.local:
            return specs.ChunkedLocalAttentionSpec(
                **shape, head_size=size // 2, attention_chunk_size=group.window
            )
        if group.window:
            return specs.SlidingWindowSpec(**shape, head_size=size // 2, sliding_window=group.window)
        return specs.MLAAttentionSpec(**shape, head_size=size)

    by_layer = {name: describe(*layer) for name, layer in layers.items()}
    alike = len(set(group.token_bytes)) == 1
    spec = next(iter(by_layer.values())) if alike else specs.UniformTypeKVCacheSpecs(BLOCK, by_layer)
    return specs.KVCacheGroupSpec(list(by_layer), spec)
