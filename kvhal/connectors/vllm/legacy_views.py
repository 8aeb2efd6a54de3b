"""Shows the objects of vLLM 0.9.2 to 0.17 with the fields that later releases have added."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from vllm.v1 import kv_cache_interface as interface


class _View:
    """`wrapped`, with each of `defaults` that it lacks."""

    def __init__(self, wrapped: Any, **defaults: object) -> None:
        self._wrapped = wrapped
        vars(self).update({name: value for name, value in defaults.items() if not hasattr(wrapped, name)})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)


def of_config(config: Any) -> Any:
    parallel = config.parallel_config
    view: Any = _View(config)
    view.parallel_config = _View(
        parallel,
        decode_context_parallel_size=1,
        data_parallel_index=parallel.data_parallel_rank,
        local_world_size=parallel.world_size,
    )
    view.load_config, load_format = _View(config.load_config), config.load_config.load_format
    view.load_config.load_format = getattr(load_format, "value", load_format)  # It was once an enum.
    return view


def of_request(request: Any) -> Any:
    sampling = request.sampling_params
    needs_every_token = sampling is None or sampling.prompt_logprobs is not None
    view: Any = _View(
        request, prompt_embeds=None, mm_features=(), skip_reading_prefix_cache=needs_every_token
    )
    view.lora_request = request.lora_request and _View(request.lora_request, load_inplace=False)
    # These releases identify media in several ways, not all by content. Such a request bypasses the cache.
    view.bypasses_cache = request.has_encoder_inputs
    return view


def of_step(step: Any) -> Any:
    running = step.scheduled_cached_reqs
    view: Any = _View(step, preempted_req_ids=None)
    if not hasattr(running, "resumed_req_ids"):
        flags = zip(running.req_ids, running.resumed_from_preemption, strict=True)
        view.scheduled_cached_reqs = _View(
            running, resumed_req_ids={name for name, resumed in flags if resumed}
        )
    return view


def plan(config: Any, kv_caches: Mapping[str, Any]) -> Any:
    """The `KVCacheConfig` that vLLM makes for full attention, which it gives no connector before 0.11.1.

    A worker gives its `kv_caches`, and each of those is then checked against the size of a block here.
    """
    model, blocks = config.model_config, 0
    fields = {
        "block_size": config.cache_config.block_size,
        "num_kv_heads": model.get_num_kv_heads(config.parallel_config),
        "head_size": model.get_head_size(),
        "dtype": model.dtype,
    }
    if kv_caches:
        cache = next(iter(kv_caches.values()))
        first = cache[0] if isinstance(cache, list | tuple) else cache
        keys_then_values = first.dim() > 2 and first.shape[0] == 2
        blocks, fields["dtype"] = first.shape[keys_then_values], first.dtype
    if not hasattr(interface, "MLAAttentionSpec"):
        spec = interface.FullAttentionSpec(**fields, use_mla=model.use_mla)
    else:
        spec = (interface.MLAAttentionSpec if model.use_mla else interface.FullAttentionSpec)(**fields)
    return SimpleNamespace(
        num_blocks=blocks, kv_cache_groups=[interface.KVCacheGroupSpec(list(kv_caches), spec)]
    )
