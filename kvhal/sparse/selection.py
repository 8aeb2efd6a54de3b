"""Keeps codes beside a paged KV cache, and chooses the blocks that each KV head reads in a decode step."""

from collections.abc import Callable, Sequence

import torch

from kvhal.hal.sparse_kernel import Codes, HashKernel
from kvhal.sparse.policy import Policy, Role, Shape

KeyReader = Callable[[torch.Tensor], torch.Tensor]
"""Gives one layer's keys [n, KV heads, block tokens, key size] for int64 block ids [n]."""

_SEED = 0
# Bounds the float32 copy of the keys that encoding makes.
_ELEMENTS_AT_ONCE = 1 << 20


def rotation(shape: Shape) -> torch.Tensor:
    """[key size, bits] with orthonormal rows, so it keeps products. It spreads a key's few large elements."""
    noise = torch.Generator("cpu").manual_seed(_SEED)
    gaussian = torch.randn(shape.bits, shape.key_size, generator=noise, dtype=torch.float32, device="cpu")
    basis: torch.Tensor = torch.linalg.qr(gaussian).Q
    return basis.T.contiguous()


class Step:
    """Requests that each decode one token, in a context of more than the budget.

    A request's last block is always read and never scored, as it is still being written.
    """

    def __init__(self, policy: Policy, tables: torch.Tensor, lengths: torch.Tensor) -> None:
        """int32 `tables` [requests, blocks] are on the device; `lengths` count the new token, on the host."""
        block_tokens, device = policy.shape.block_tokens, tables.device
        self.policy = policy
        last = (lengths.long() - 1) // block_tokens
        self.lengths = (lengths - (last + 1 - policy.budget_blocks) * block_tokens).int().to(device)
        """How many tokens the chosen blocks hold."""
        places, last = torch.arange(int(last.max()), device=device), last.to(device)[:, None]
        self.blocks = tables[:, : len(places)].masked_fill(places >= last, -1)
        """The ids of the blocks that are scored, and -1 past a request's own."""
        self._last_blocks = tables.gather(1, last)[:, None]
        always = (places == 0) | (places > last - policy.recent_blocks)
        self._bias = torch.where(always, torch.inf, 0.0).masked_fill(places >= last, -torch.inf)[:, None]
        self._weights = self._bias

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        """Block ids [requests, KV heads, budget], in order, by [requests, KV heads, queries, blocks].

        Each query head has one vote, which it divides as its attention would.
        """
        self._weights = logits.softmax(-1).sum(2)
        return self._best(self._weights)

    def reuse(self) -> torch.Tensor:
        """Heads of different layers do not correspond, so all get what the latest heads liked best."""
        return self._best(self._weights.sum(1, keepdim=True)).expand(-1, self.policy.shape.kv_heads, -1)

    def _best(self, weights: torch.Tensor) -> torch.Tensor:
        ranks = weights.nan_to_num(0.0, 0.0, 0.0) + self._bias
        places = ranks.topk(self.policy.budget_blocks - 1, sorted=False).indices.sort().values
        chosen = self.blocks[:, None].expand_as(ranks).gather(2, places)
        return torch.cat((chosen, self._last_blocks.expand(-1, ranks.shape[1], 1)), 2)


class Selector:
    """Codes are made from the cache's own keys when a step first needs them, however those got there.

    So its owner has one duty: to `forget` every block that is written. Use it from one thread.
    """

    def __init__(self, policy: Policy, layers: Sequence[int], blocks: int, kernel: HashKernel) -> None:
        shape, device = policy.shape, kernel.device.torch_device
        self.policy, self.kernel = policy, kernel
        self.roles = policy.roles_of(layers)
        self.codes = {
            layer: Codes.blank(blocks * shape.kv_heads, shape.block_tokens, shape.bits, device)
            for layer, role in self.roles.items()
            if role is Role.CHOOSES
        }
        self._rotation = rotation(shape).to(device)
        self._heads = torch.arange(shape.kv_heads, dtype=torch.int32, device=device)
        # One more, so that the id -1 names no real block.
        self._encoded = torch.zeros(blocks + 1, dtype=torch.bool, device=device)
        self._rows = self._stale = torch.empty(0, dtype=torch.long, device=device)

    @property
    def code_bytes(self) -> int:
        parts = (part for codes in self.codes.values() for part in (codes.signs, codes.scales, codes.means))
        return sum(part.nbytes for part in (*parts, self._encoded))

    def forget(self, blocks: torch.Tensor) -> None:
        """int64 ids on the device, among which -1 means none."""
        self._encoded[blocks] = False

    def begin(self, tables: torch.Tensor, lengths: torch.Tensor) -> Step:
        """Then call `select` for each layer that is not dense, in order."""
        step = Step(self.policy, tables, lengths)
        blocks = step.blocks.long()
        self._stale = torch.unique(blocks[(blocks >= 0) & ~self._encoded[blocks]])
        self._rows = (step.blocks[:, None] * len(self._heads) + self._heads[:, None]).flatten(0, 1)
        return step

    def select(
        self, step: Step, layer: int, queries: torch.Tensor, scale: float, keys: KeyReader
    ) -> torch.Tensor:
        """Block ids [requests, KV heads, budget] for `queries` [requests, heads, key size]."""
        if self.roles[layer] is Role.REUSES:
            return step.reuse()
        if len(self._stale):
            self._encode(layer, keys)
        rotated = (
            (queries.float() @ self._rotation).mul_(scale).view(len(self._rows), -1, self.policy.shape.bits)
        )
        logits = self.kernel.score(rotated, self._rows, self.codes[layer])
        return step.choose(logits.view(len(queries), -1, *logits.shape[1:]))

    def _encode(self, layer: int, keys: KeyReader) -> None:
        shape = self.policy.shape
        at_once = max(1, _ELEMENTS_AT_ONCE // (shape.kv_heads * shape.block_tokens * shape.bits))
        for blocks in torch.split(self._stale, at_once):
            rows = (blocks.int()[:, None] * shape.kv_heads + self._heads).flatten()
            self.kernel.encode(keys(blocks).flatten(0, 1).float() @ self._rotation, rows, self.codes[layer])
        if layer == max(self.codes):  # Not sooner: an engine may prepare a step and never run it.
            self._encoded[self._stale] = True
