"""Sparse attention over vLLM's FLASH_ATTN, the default on most CUDA devices. It has never run on one."""

import dataclasses
from typing import Any

import torch
from vllm.v1.attention.backends import fa_utils, flash_attn

from kvhal.connectors.vllm.sparse import Batch, SparseBuilder, SparseForward, by_head


class SparseFlashImpl(SparseForward, flash_attn.FlashAttentionImpl):  # type: ignore[misc]
    experimental = True

    def unsupported(self) -> str | None:
        return "FlashAttention 4" if self.vllm_flash_attn_version == 4 else super().unsupported()

    def attend(
        self, queries: torch.Tensor, cache: torch.Tensor, chosen: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        heads, (cache, tables) = chosen.shape[1], by_head(cache, chosen)
        if batch.schedule is None:
            starts = torch.arange(len(tables) + 1, dtype=torch.int32, device=tables.device)
            batch.schedule = starts, batch.step.lengths.repeat_interleave(heads)
        keys, values = torch.split(cache.transpose(1, 2), self.head_size, -1)
        grouped = queries.contiguous().view(len(tables), -1, self.head_size)
        output = torch.empty_like(grouped)
        fa_utils.flash_attn_varlen_func(
            q=grouped,
            k=keys,
            v=values,
            out=output,
            cu_seqlens_q=batch.schedule[0],
            max_seqlen_q=1,
            seqused_k=batch.schedule[1],
            max_seqlen_k=batch.step.policy.budget_tokens,
            softmax_scale=self.scale,
            causal=True,
            block_table=tables,
            softcap=self.logits_soft_cap,
            fa_version=self.vllm_flash_attn_version,
        )
        return output.view(queries.shape)


class SparseFlashBuilder(SparseBuilder, flash_attn.FlashAttentionMetadataBuilder):  # type: ignore[misc]
    def use_cascade_attention(self, *_: object, **__: object) -> bool:
        return False

    def build_others(self, metadata: Any, shortened: Any) -> Any:
        """The kernel schedules these itself: a second build would overwrite the first one's buffer."""
        return dataclasses.replace(metadata, seq_lens=shortened.seq_lens, scheduler_metadata=None)


class SparseFlashBackend(flash_attn.FlashAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[SparseFlashImpl]:
        return SparseFlashImpl

    @staticmethod
    def get_builder_cls() -> type[SparseFlashBuilder]:
        return SparseFlashBuilder
