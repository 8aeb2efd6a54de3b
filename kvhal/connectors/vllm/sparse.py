"""Sparse attention in a vLLM worker: the part that every backend's adapter shares.

An adapter is dense until the connector attaches it, with the same settings that go into the keys of the KV.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from kvhal.config.values import format_size
from kvhal.connectors.vllm.sparse_hook import ADAPTERS, refuse
from kvhal.connectors.vllm.versions import installed_version
from kvhal.engine.moves import Job
from kvhal.hal import SKIP, device_of
from kvhal.hal.loader import best_hash_kernel
from kvhal.hal.sparse_kernel import BLOCK_SIZES
from kvhal.sparse.policy import Policy, Role, Shape
from kvhal.sparse.selection import Selector, Step

log = logging.getLogger(__name__)

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass
class Batch:
    """The requests of a step that are decoded sparsely."""

    step: Step
    tokens: torch.Tensor | None
    """These requests' places among the step's tokens, or None if the step has no others."""
    others: Any
    """The backend's metadata for the rest of the step. In it these requests see one token, to no purpose."""
    schedule: Any = None
    """What the backend's kernel needs for every layer of the step."""


class SparseImpl:
    """Comes before vLLM's implementation among an adapter's bases."""

    experimental: ClassVar[bool] = False
    selector: Selector | None = None
    layer_number = -1
    num_heads: int
    head_size: int
    scale: float

    def unsupported(self) -> str | None:
        """A feature of this layer that counts on positions or on whole heads."""
        window = getattr(self, "sliding_window", None)
        features = {
            "a sliding window": window not in (None, -1, (-1, -1)),
            "ALiBi": getattr(self, "alibi_slopes", None) is not None,
            "attention sinks": getattr(self, "sinks", None) is not None,
            "another layer's KV": getattr(self, "kv_sharing_target_layer_name", None) is not None,
        }
        return next((name for name, used in features.items() if used), None)

    def read_keys(self, cache: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
        """The keys as a `KeyReader` gives them, from a `cache` [blocks, KV heads, tokens, K and V]."""
        return cache[..., : self.head_size][blocks]

    def attend(
        self, queries: torch.Tensor, cache: torch.Tensor, chosen: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        """The output for `queries` [requests, heads, size], each KV head reading its `chosen` blocks."""
        raise NotImplementedError

    def sparse_batch(self, metadata: Any) -> Batch | None:
        batch: Batch | None = getattr(metadata, "kvhal_sparse", None)
        if batch is None or self.selector is None or self.selector.roles[self.layer_number] is Role.DENSE:
            return None
        return batch

    def decode(self, queries: torch.Tensor, cache: torch.Tensor, batch: Batch) -> torch.Tensor:
        assert self.selector is not None
        chosen = self.selector.select(
            batch.step, self.layer_number, queries, self.scale, lambda blocks: self.read_keys(cache, blocks)
        )
        return self.attend(queries, cache, chosen, batch)


class SparseForward(SparseImpl):
    """For the backends whose `forward` serves prefill and decode alike."""

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        batch = self.sparse_batch(attn_metadata)
        if batch is None or batch.tokens is not None:
            metadata = attn_metadata if batch is None else batch.others
            dense = super().forward  # type: ignore[misc]
            dense(layer, query, key, value, kv_cache, metadata, output, output_scale, output_block_scale)
        if batch is not None:
            tokens = slice(len(batch.step.lengths)) if batch.tokens is None else batch.tokens
            output[tokens] = self.decode(query[tokens], kv_cache, batch)
        return output


class SparseBuilder:
    """Comes before vLLM's metadata builder among an adapter's bases."""

    supports_update_block_table = False

    def __init__(self, spec: Any, layer_names: list[str], config: Any, *rest: Any, **named: Any) -> None:
        super().__init__(spec, layer_names, config, *rest, **named)  # type: ignore[call-arg]
        self._impl: SparseImpl = config.compilation_config.static_forward_context[layer_names[0]].impl

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """Which requests are sparse changes from step to step, so attention stays out of graphs."""
        from vllm.v1.attention.backend import AttentionCGSupport

        return AttentionCGSupport.NEVER

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        common = common_attn_metadata
        metadata = super().build(0, common, fast_build)  # type: ignore[misc]
        if (selector := self._impl.selector) is None:
            return metadata
        selector.forget(common.slot_mapping // selector.policy.shape.block_tokens)
        if common.max_seq_len <= selector.policy.budget_tokens or common.is_prefilling is None:
            return metadata
        count = common.num_reqs
        starts, lengths = common.query_start_loc_cpu[: count + 1], common.seq_lens[:count].cpu()
        # A prompt's last token may come alone, as after a hit. It stays dense, so a hit changes no answer.
        decodes = (starts.diff() == 1) & ~common.is_prefilling[:count].cpu()
        if not (is_sparse := decodes & (lengths > selector.policy.budget_tokens)).any():
            return metadata
        device = common.seq_lens.device
        requests = is_sparse.nonzero()[:, 0].to(device)
        batch = Batch(selector.begin(common.block_table_tensor[requests], lengths[is_sparse]), None, None)
        if not is_sparse.all():
            batch.tokens = starts[:-1][is_sparse].long().to(device)
            shortened = dataclasses.replace(common, seq_lens=common.seq_lens.index_fill(0, requests, 1))
            batch.others = self.build_others(metadata, shortened)
        metadata.kvhal_sparse = batch
        return metadata

    def build_others(self, metadata: Any, shortened: Any) -> Any:
        return super().build(0, shortened)  # type: ignore[misc]


def by_head(cache: torch.Tensor, chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A view of `cache` in which each head of a block is a block, and `chosen` as tables into it.

    With them a kernel that has one table for each request reads other blocks for each KV head.
    """
    blocks, heads = cache.shape[:2]
    if heads == 1:
        return cache, chosen[:, 0].contiguous()
    unit = math.gcd(*cache.stride()[:2])
    block_step, head_step = (stride // unit for stride in cache.stride()[:2])
    size = ((blocks - 1) * block_step + (heads - 1) * head_step + 1, 1, *cache.shape[2:])
    offsets = torch.arange(0, heads * head_step, head_step, dtype=chosen.dtype, device=chosen.device)
    tables = torch.add(offsets[:, None], chosen, alpha=block_step).flatten(0, 1)
    return cache.as_strided(size, (unit, unit, *cache.stride()[2:])), tables


class SparseAttention:
    """Attaches a rank's layers to one selector."""

    def __init__(self, config: Any, blocks: int, kv_caches: Mapping[str, Any], budget_tokens: int) -> None:
        layers = config.compilation_config.static_forward_context
        impls = {name: _sparse_impl(name, layers[name]) for name in kv_caches}
        numbers = {
            name: next((int(part) for part in name.split(".") if part.isdigit()), -1) for name in impls
        }
        total, (cache, *others) = config.model_config.get_total_num_hidden_layers(), kv_caches.values()
        if len(set(numbers.values()) & set(range(total))) < len(impls) or any(
            (other.shape, other.dtype) != (cache.shape, cache.dtype) for other in others
        ):
            raise refuse("it needs a model whose layers each have one attention, all of one shape")
        heads, block_tokens, width = (cache if cache.ndim == 4 else cache[:, None]).shape[1:]
        if cache.dtype not in _FLOATS or block_tokens not in BLOCK_SIZES or len(cache) % blocks:
            raise refuse(f"the KV is {cache.dtype} in blocks of {block_tokens} tokens", "use --block-size 32")
        impl = next(iter(impls.values()))
        shape = Shape(total, heads, impl.head_size, block_tokens, width * cache.element_size())
        policy, kernel = Policy.of(shape, budget_tokens), best_hash_kernel(device_of(cache))
        try:
            self.selector = Selector(policy, list(numbers.values()), len(cache), kernel)
        except torch.OutOfMemoryError:
            needs = f"its codes need {policy.code_share:.1%} of the KV's memory beside it"
            raise refuse(needs, "lower --gpu-memory-utilization") from None
        self._parts = torch.arange(len(cache) // blocks, device=cache.device)
        for name, one in impls.items():
            one.selector, one.layer_number = self.selector, numbers[name]
        if first := next((name for name in impls if numbers[name] in self.selector.codes), None):
            _rehearse(impls[first], self.selector, kv_caches[first])
        roles = list(self.selector.roles.values())
        log.warning(
            "Sparse attention%s changes answers past %d tokens of context. Layers: %s. Blocks of %d tokens; "
            "codes take %s, %s kernel",
            " (experimental on this backend)" if impl.experimental else "",
            policy.budget_tokens,
            ", ".join(f"{roles.count(role)} {role.value}" for role in Role),
            block_tokens,
            format_size(self.selector.code_bytes),
            kernel.name,
        )

    def forget_loaded(self, job: Job) -> None:
        """Drops its blocks' codes. One of the scheduler's blocks may be several of the kernel's."""
        written = [block for move in job.moves for block in move.block_ids if block != SKIP]
        ids = torch.tensor(written, dtype=torch.long).to(self._parts.device)
        self.selector.forget((ids[:, None] * len(self._parts) + self._parts).flatten())


def _rehearse(impl: SparseImpl, selector: Selector, cache: torch.Tensor) -> None:
    """One step over the null block, so that a kernel that has changed stops the start and not a request."""
    policy = selector.policy
    tables = cache.new_zeros(1, policy.budget_blocks + 1, dtype=torch.int32)
    queries = cache.new_zeros(1, impl.num_heads, impl.head_size)
    try:
        step = selector.begin(tables, torch.tensor([policy.budget_tokens + 1]))
        impl.decode(queries, cache, Batch(step, None, None))
    except Exception as error:
        raise refuse(f"a trial step failed on vLLM {installed_version()} ({error!r})") from error


def _sparse_impl(name: str, layer: Any) -> SparseImpl:
    if not isinstance(impl := getattr(layer, "impl", None), SparseImpl):
        raise refuse(
            f"layer {name} runs {type(impl).__name__}, not kvhal's form of {' or '.join(ADAPTERS)}",
            "choose one with --attention-backend, keep kvhal in VLLM_PLUGINS, and start this engine in a "
            "process that has run no dense one",
        )
    # vLLM derives a backend for layers whose block tables it rewrites, as for chunked local attention.
    if not (backend := layer.get_attn_backend()).__module__.startswith("kvhal."):
        raise refuse(f"layer {name} uses {backend.__name__}, which it does not support")
    if feature := impl.unsupported():
        raise refuse(f"layer {name} uses {feature}, which it does not support")
    return impl
