"""An engine without a model: KV tensors whose stores and restores are timed, compared and proven."""

import contextlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

import torch

from benchmarks.row import UnprovenError
from kvhal import Cache, Group, Result
from kvhal.hal import device_of

LAYERS, BLOCK_TOKENS, CHUNK_TOKENS = 8, 16, 256
LEAST_FROM_TIER = 0.75
"""Of a restore from a lower tier. The pool keeps the prompt's start, and is an eighth of the prompt."""

Wait = Callable[["Future[Result]"], Result]


class Size(NamedTuple):
    """Of one prompt."""

    records: int
    record_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.records * self.record_bytes


def wait_idly(future: "Future[Result]") -> Result:
    return future.result()


def wait_busily(future: "Future[Result]") -> Result:
    """Holds the interpreter's lock whenever it can, as the thread that drives a model does."""
    while not future.done():
        sum(range(2000))
    return future.result()


class Engine(contextlib.ExitStack):
    """Stores from the first half of its blocks, and restores into the second."""

    def __init__(self, size: Size, model: str, settings: Mapping[str, object]) -> None:
        super().__init__()
        self._model, self._blocks = model, size.records * CHUNK_TOKENS // BLOCK_TOKENS
        block_words = size.total_bytes // self._blocks // LAYERS // 8
        self._words = [torch.zeros(2, self._blocks, block_words, dtype=torch.int64) for _ in range(LAYERS)]
        for source, _ in self._words:
            source.random_()
        self._tokens = list(range(size.records * CHUNK_TOKENS))
        self.connect(settings)

    def connect(self, settings: Mapping[str, object]) -> None:
        """Closes the cache that it had, and opens another on the same tensors."""
        self.close()
        kv = [layer.view(torch.uint8).flatten(0, 1) for layer in self._words]
        self._cache = self.enter_context(Cache(device_of(kv[0]), **settings))
        self._shard = self._cache.attach(Group(kv, BLOCK_TOKENS), model=self._model)

    def change_prompt(self) -> None:
        """Other keys and other bytes, so that nothing stored before can pass for it."""
        self._tokens[0] += 1
        for source, _ in self._words:
            source.add_(1)

    def store(self, wait: Wait = wait_idly) -> float:
        """Returns the seconds from the call to its result."""
        started = time.perf_counter()
        result = wait(self._shard.store(self._tokens, range(self._blocks)))
        seconds = time.perf_counter() - started
        if result.tokens != len(self._tokens):
            raise UnprovenError(f"a store of {len(self._tokens)} new tokens gave {result}")
        return seconds

    def flush(self) -> float:
        started = time.perf_counter()
        if not self._cache.flush():
            raise UnprovenError("a lower tier stalled in a flush")
        return time.perf_counter() - started

    def proven_restore(self, tier: str, wait: Wait = wait_idly) -> float:
        """Returns the seconds from the call to its result."""
        self.erase_target()
        started = time.perf_counter()
        tokens_by_tier = self.restore(wait)
        seconds = time.perf_counter() - started
        require_tier(tier, tokens_by_tier)
        self.compare()
        return seconds

    def erase_target(self) -> None:
        for _, target in self._words:
            target.zero_()

    def restore(self, wait: Wait = wait_idly) -> dict[str, int]:
        """Returns the tokens that each tier served."""
        result = wait(self._shard.restore(self._tokens, range(self._blocks, 2 * self._blocks)))
        if result.tokens != len(self._tokens):
            raise UnprovenError(f"a restore of {len(self._tokens)} tokens gave {result}")
        return dict(result.tokens_by_tier)

    def compare(self) -> None:
        if not all(torch.equal(source, target) for source, target in self._words):
            raise UnprovenError("a restore gave other bytes than were stored")


def require_tier(tier: str, tokens_by_tier: Mapping[str, int]) -> None:
    least = 1 if tier == "memory" else LEAST_FROM_TIER
    if tokens_by_tier.get(tier, 0) < max(least * sum(tokens_by_tier.values()), 1):
        raise UnprovenError(f"a restore from {tier} was served by {dict(tokens_by_tier)}")
