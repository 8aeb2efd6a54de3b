"""Sparse attention over vLLM's CPU_ATTN kernel."""

import functools
from typing import Any

import torch
from vllm import envs
from vllm.v1.attention.backends import cpu_attn

from kvhal.connectors.vllm.sparse import Batch, SparseBuilder, SparseForward, by_head

ops = cpu_attn.ops  # Their module differs between releases.
BLOCK_TOKENS = 32
"""The smallest that the kernel takes. vLLM splits its own blocks into these."""


class PagedDecode:
    """vLLM's kernel for one new token of each request, scheduled once for all the layers of a step."""

    def __init__(self, queries: torch.Tensor, cache: torch.Tensor, lengths: torch.Tensor) -> None:
        requests, heads, size = queries.shape
        self._lengths, self._starts = lengths, torch.arange(requests + 1, dtype=torch.int32)
        self._schedule = ops.cpu_attn_get_scheduler_metadata(
            num_reqs=requests,
            num_heads=heads,
            num_kv_heads=cache.shape[1],
            head_dim=size,
            seq_lens=lengths,
            dtype=queries.dtype,
            query_start_loc=self._starts,
            causal=True,
            sliding_window_size=-1,
            isa=cpu_attn._get_attn_isa(cache.dtype, cache.shape[2], size),
            enable_kv_split=envs.VLLM_CPU_ATTN_SPLIT_KV,
        )

    def __call__(
        self, queries: torch.Tensor, cache: torch.Tensor, tables: torch.Tensor, scale: float, cap: float = 0
    ) -> torch.Tensor:
        output, (keys, values) = torch.empty_like(queries), _halves(cache)
        ops.cpu_attention_with_kv_cache(
            query=queries,
            key_cache=keys,
            value_cache=values,
            output=output,
            query_start_loc=self._starts,
            seq_lens=self._lengths,
            scale=scale,
            causal=True,
            alibi_slopes=None,
            sliding_window=-1,
            block_table=tables,
            softcap=cap,
            scheduler_metadata=self._schedule,
            s_aux=None,
        )
        return output


class SparseCpu(SparseForward):
    logits_soft_cap = 0.0

    def read_keys(self, cache: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
        packed = _halves(cache)[0][blocks]
        order = _key_order(cache.dtype, *packed.shape[2:])
        return packed.flatten(2).flatten(0, 1).index_select(1, order).view(packed.shape)

    def attend(
        self, queries: torch.Tensor, cache: torch.Tensor, chosen: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        heads, (cache, tables) = chosen.shape[1], by_head(cache, chosen)
        grouped = queries.contiguous().view(len(tables), -1, self.head_size)
        if batch.schedule is None:
            batch.schedule = PagedDecode(grouped, cache, batch.step.lengths.repeat_interleave(heads))
        output: torch.Tensor = batch.schedule(grouped, cache, tables, self.scale, self.logits_soft_cap)
        return output.view(queries.shape)


class SparseCpuImpl(SparseCpu, cpu_attn.CPUAttentionBackendImpl):  # type: ignore[misc]
    pass


class SparseCpuBuilder(SparseBuilder, cpu_attn.CPUAttentionMetadataBuilder):  # type: ignore[misc]
    pass


class SparseCpuBackend(cpu_attn.CPUAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [BLOCK_TOKENS]

    @staticmethod
    def get_impl_cls() -> type[SparseCpuImpl]:
        return SparseCpuImpl

    @staticmethod
    def get_builder_cls() -> type[SparseCpuBuilder]:
        return SparseCpuBuilder


def _halves(cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each head of a block holds all of its K and then all of its V, whatever the shape says."""
    return cache.view(*cache.shape[:2], 2 * cache.shape[2], -1).chunk(2, 2)


@functools.cache
def _key_order(dtype: torch.dtype, tokens: int, size: int) -> torch.Tensor:
    """Where each element of a block's keys lies. It depends on the processor, so the kernel is asked."""
    numbers, found = torch.arange(tokens * size).view(tokens, 1, size), torch.zeros(tokens * size)
    isa = cpu_attn._get_attn_isa(dtype, tokens, size)
    for shift in (0, 8):  # Every float type holds one byte exactly.
        digits = (numbers >> shift & 255).to(dtype)
        keys, values = _halves(torch.zeros(1, 1, tokens, 2 * size, dtype=dtype))
        ops.cpu_attn_reshape_and_cache(digits, digits, keys, values, torch.arange(tokens), isa)
        found += keys.flatten().float() * (1 << shift)
    return found.argsort()
