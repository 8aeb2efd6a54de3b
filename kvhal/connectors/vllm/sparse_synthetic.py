"""One request's decode attention over random KV, by the code that the CPU adapter runs, for the benchmark."""

from collections.abc import Callable

import torch

from kvhal.connectors.vllm.sparse import Batch
from kvhal.connectors.vllm.sparse_cpu import PagedDecode, SparseCpu
from kvhal.hal.sparse_kernel import HashKernel
from kvhal.sparse.policy import Policy, Role
from kvhal.sparse.selection import Selector

_DENSE_BLOCK_TOKENS = 128  # vLLM's default.


class SyntheticDecode:
    def __init__(self, policy: Policy, heads: int, tokens: int, kernel: HashKernel) -> None:
        shape = policy.shape
        large = -(-tokens // _DENSE_BLOCK_TOKENS)
        small = large * _DENSE_BLOCK_TOKENS // shape.block_tokens
        cache = torch.randn(small, shape.kv_heads, shape.block_tokens, 2 * shape.key_size).bfloat16()
        self._caches = [cache.clone() for _ in range(shape.layers)]
        self._large_shape = (large, shape.kv_heads, _DENSE_BLOCK_TOKENS, -1)
        self._large_table, self._table = (torch.randperm(n, dtype=torch.int32)[None] for n in (large, small))
        self._lengths = torch.tensor([tokens], dtype=torch.int32)
        self._like = cache.new_empty(1, heads, shape.key_size)
        self._selector = Selector(policy, range(shape.layers), small, kernel)
        self._impl = SparseCpu()
        self._impl.selector, self._impl.head_size = self._selector, shape.key_size
        self._impl.scale = shape.key_size**-0.5
        self.code_share = self._selector.code_bytes / (cache.nbytes * shape.layers)

    def begin(self, sparse: bool) -> Callable[[int, torch.Tensor], torch.Tensor]:
        """Prepares a step, and gives the attention of each layer for its queries [1, heads, size]."""
        impl, table = self._impl, self._table if sparse else self._large_table
        caches = self._caches if sparse else [cache.view(self._large_shape) for cache in self._caches]
        dense = PagedDecode(self._like, caches[0], self._lengths)
        batch = Batch(self._selector.begin(table, self._lengths), None, None) if sparse else None

        def attend(layer: int, queries: torch.Tensor) -> torch.Tensor:
            if batch is None or self._selector.roles[layer] is Role.DENSE:
                return dense(queries, caches[layer], table, impl.scale)
            impl.layer_number = layer
            return impl.decode(queries, caches[layer], batch)

        return attend
