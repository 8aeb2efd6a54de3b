"""Sparse attention over vLLM's CPU_MLA kernel. The latent and its rotary part are one key, of one KV head."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.attention.backends.mla import cpu_mla

from kvhal.connectors.vllm.sparse import Batch, SparseBuilder, SparseImpl


class SparseMlaImpl(SparseImpl, cpu_mla.CPUMLAImpl):  # type: ignore[misc]
    def read_keys(self, cache: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
        return cache[blocks].view(len(blocks), 1, -1, self.head_size)

    def attend(
        self, queries: torch.Tensor, cache: torch.Tensor, chosen: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        cache = cache.view(len(cache), -1, self.head_size)  # The connector is handed it with a head axis.
        decode = SimpleNamespace(block_table=chosen[:, 0].contiguous(), seq_lens=batch.step.lengths)
        output: torch.Tensor = super().forward_mqa(queries, cache, SimpleNamespace(decode=decode), None)[0]
        return output

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any) -> Any:
        """It gets only the requests with one new token, which vLLM puts first in a step."""
        if (batch := self.sparse_batch(attn_metadata)) is None:
            return super().forward_mqa(q, kv_c_and_k_pe_cache, attn_metadata, layer)
        queries = torch.cat(q, -1) if isinstance(q, tuple) else q
        if batch.tokens is None:
            return self.decode(queries, kv_c_and_k_pe_cache, batch), None
        output = super().forward_mqa(queries, kv_c_and_k_pe_cache, batch.others, layer)[0]
        output[batch.tokens] = self.decode(queries[batch.tokens], kv_c_and_k_pe_cache, batch)
        return output, None


class SparseMlaBuilder(SparseBuilder, cpu_mla.CPUMLABackend.get_builder_cls()):  # type: ignore[misc]
    def build_others(self, metadata: Any, shortened: Any) -> Any:
        decode = dataclasses.replace(metadata.decode, seq_lens=shortened.seq_lens[: metadata.num_decodes])
        return dataclasses.replace(metadata, decode=decode)


class SparseMlaBackend(cpu_mla.CPUMLABackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[SparseMlaImpl]:
        return SparseMlaImpl

    @staticmethod
    def get_builder_cls() -> type[SparseMlaBuilder]:
        return SparseMlaBuilder
