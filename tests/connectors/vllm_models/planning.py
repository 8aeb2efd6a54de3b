"""KV caches as the installed vLLM plans and allocates them, with no engine."""

from types import SimpleNamespace

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers

from kvhal.connectors.vllm import versions
from kvhal.connectors.vllm.layouts import build_group
from kvhal.engine.cache import Cache
from kvhal.hal import device_of

RELEASE = tuple(map(int, versions.installed_version().split(".")[:2]))
BLOCKS = 12
SMALL = {"max_model_len": 64, "num_gpu_blocks_override": BLOCKS, "disable_hybrid_kv_cache_manager": False}
_GQA = {"block_size": 32, "num_kv_heads": 2, "head_size": 64, "dtype": torch.bfloat16}
_MLA = {"block_size": 64, "num_kv_heads": 1, "head_size": 576, "dtype": torch.bfloat16}


def full(spec=None, **fields):
    """A layer as the release describes one: a spec, and since 0.35 the manager of its blocks."""
    if RELEASE < (0, 35):
        return spec or interface.FullAttentionSpec(**_GQA | fields)
    return managers.FullAttentionManager.layer_config(spec or interface.AttentionSpec(**_GQA | fields))


def mla(kind=interface.MLAAttentionSpec, **fields):
    if "state_content_bytes" in fields and RELEASE < (0, 32):
        del fields["state_content_bytes"]  # It follows from the name of the cache's dtype.
    if RELEASE >= (0, 32):
        fields["max_tp_shards"] = 1
    return full(kind(**_MLA | fields))


def window(tokens):
    if RELEASE < (0, 35):
        return interface.SlidingWindowSpec(**_GQA, sliding_window=tokens)
    return managers.SlidingWindowManager.layer_config(interface.AttentionSpec(**_GQA), sliding_window=tokens)


def chunked():
    if RELEASE < (0, 35):
        return interface.ChunkedLocalAttentionSpec(**_GQA, attention_chunk_size=32)
    spec = interface.AttentionSpec(**_GQA)
    return managers.ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=32)


def recurrent(block_tokens=32):
    """Two states, padded to the page of `full` with such blocks."""
    fields = {"shapes": ((3, 96), (2, 32, 32)), "dtypes": (torch.bfloat16, torch.float32)}
    fields |= {"block_size": block_tokens, "page_size_padded": 512 * block_tokens}
    if RELEASE < (0, 35):
        return interface.MambaSpec(**fields, mamba_cache_mode="align")
    return managers.MambaManager.layer_config(interface.MambaSpec(**fields), enable_prefix_caching=True)


def spec_of(layer):
    return getattr(layer, "spec", layer)


def plan(config, layers, layout="LBNHC"):
    """The `KVCacheConfig` of a model with these layers."""
    named = {f"model.layers.{at}.attn": layer for at, layer in enumerate(layers)}
    config.cache_config.block_size = spec_of(layers[0]).block_size
    if any(isinstance(spec_of(layer), interface.MambaSpec) for layer in layers):
        config.cache_config.mamba_cache_mode = "align"
    if RELEASE >= (0, 32):
        config.cache_config.kv_cache_layout = layout
    if RELEASE < (0, 35):
        return kv_cache_utils.get_kv_cache_configs(config, [named], [1 << 30])[0]
    from vllm.v1.core import kv_cache_planning as planning

    ranks = config.parallel_config.world_size
    arguments = config, [named] * ranks, [1 << 30] * ranks, planning.get_kv_cache_groups(config, named)
    if RELEASE < (0, 36):
        return planning.get_kv_cache_configs(*arguments)[0]
    return planning.plan_kv_cache(*arguments)[1][0]


def allocate(config, planned, kernel_tokens=None, backends=()):
    """What the model runner registers. Before 0.32 each layer's attention backend shapes its tensor."""
    groups = versions.cached_groups(config, planned)
    sizes = [kernel_tokens or group.block_tokens for group in groups]
    if RELEASE >= (0, 32):
        from vllm.v1.worker.utils import allocate_kv_cache

        layout = config.cache_config.get_resolved_kv_cache_layout()
        return allocate_kv_cache(planned, torch.device("cpu"), layout, sizes)
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner
    from vllm.v1.worker.utils import AttentionGroup

    (group,) = groups
    layers = [
        AttentionGroup(backend, [name], spec, 0)
        for backend, (name, spec) in zip(backends, group.specs.items(), strict=True)
    ]
    runner = SimpleNamespace(device="cpu", runner_only_attn_layers=(), cache_config=config.cache_config)
    runner._kv_cache_spec_attn_group_iterator = lambda: layers
    raw = GPUModelRunner._allocate_kv_cache_tensors(runner, planned)
    return GPUModelRunner._reshape_kv_cache_tensors(runner, raw, sizes)


def build(config, planned, kv_caches):
    return [
        build_group(info, kv_caches, planned.num_blocks) for info in versions.cached_groups(config, planned)
    ]


def require_round_trip(config, planned, kv_caches, block_axis=0):
    """Store two blocks of each group and restore them elsewhere. All memory must be as after torch's copy."""
    infos, noise = versions.cached_groups(config, planned), torch.Generator().manual_seed(0)
    tensors = {name: [cache] if torch.is_tensor(cache) else cache for name, cache in kv_caches.items()}
    storages = {
        t.untyped_storage().data_ptr(): t.untyped_storage() for parts in tensors.values() for t in parts
    }
    memories = [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages.values()]
    before = [memory.random_(generator=noise).clone() for memory in memories]
    sources, targets = [[7, 2], [4, 9]][: len(infos)], [[BLOCKS - 1, 3], [1, 6]][: len(infos)]
    for info, source, target in zip(infos, sources, targets, strict=True):
        for tensor in (tensor for name in info.specs for tensor in tensors[name]):
            rows, data = tensor.shape[block_axis] // BLOCKS, tensor.view(torch.uint8)
            for at in [1] if info.recurrent else [0, 1]:  # Only the last state is restored.
                data.narrow(block_axis, target[at] * rows, rows).copy_(
                    data.narrow(block_axis, source[at] * rows, rows)
                )
    expected = [memory.clone() for memory in memories]
    for memory, original in zip(memories, before, strict=True):
        memory.copy_(original)
    prompt = list(range(2 * infos[0].block_tokens))
    with Cache(device_of(memories[0]), memory_size="16MiB", chunk_tokens=infos[0].block_tokens) as cache:
        shard = cache.attach(build(config, planned, kv_caches), model="layout")
        assert shard.store(prompt, sources).result().tokens == len(prompt)
        assert shard.restore(prompt, targets).result().tokens == len(prompt)
    assert all(map(torch.equal, memories, expected))
    assert not all(map(torch.equal, memories, before))
