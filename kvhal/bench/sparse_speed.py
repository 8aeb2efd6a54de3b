"""One decode step of one request, dense and sparse by turns: its attention alone, and the whole model."""

import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from msgspec import Struct

from kvhal.bench.sparse_quality import DENSE, SHIPPED, ModelRunner
from kvhal.bench.timing import Spread, time_interleaved
from kvhal.sparse.policy import Policy


class Decode(Protocol):
    """An engine's attention over a cache of random KV."""

    code_share: float

    def begin(self, sparse: bool) -> Callable[[int, torch.Tensor], torch.Tensor]: ...


class Speed(Struct):
    tokens: int
    budget_tokens: int
    attention_ms: dict[str, Spread]
    """The time in all layers, the dense ones and the selection included."""
    attention_speedup: Spread
    tokens_per_s: dict[str, Spread]
    first_step_ms: float
    """The attention of the first step, which also encodes the whole context."""
    code_share: float


def measure_speed(runner: ModelRunner, decode: Decode, policy: Policy, tokens: int, rounds: int) -> Speed:
    shape = policy.shape
    queries = torch.randn(shape.layers, 1, runner.model.config.num_attention_heads, shape.key_size).bfloat16()

    def attention(sparse: bool) -> None:
        attend = decode.begin(sparse)
        for layer, query in enumerate(queries):
            attend(layer, query)

    def model(sparse: bool) -> None:
        attend = decode.begin(sparse)

        def of_layer(layer: int, query: torch.Tensor, *_: object) -> torch.Tensor:
            return attend(layer, query.transpose(0, 1).bfloat16().contiguous()).transpose(0, 1).float()

        runner.run(torch.tensor([1]), tokens - 1, of_layer).argmax()

    started = time.perf_counter()
    attention(True)
    first_step_s = time.perf_counter() - started
    alone, whole = (
        time_interleaved({DENSE: partial(step, False), SHIPPED: partial(step, True)}, rounds)
        for step in (attention, model)
    )
    return Speed(
        tokens,
        policy.budget_tokens,
        {name: Spread.of([1000 * one for one in seconds]) for name, seconds in alone.items()},
        Spread.of_speedup(alone[DENSE], alone[SHIPPED]),
        {name: Spread.of([1 / one for one in seconds]) for name, seconds in whole.items()},
        1000 * first_step_s,
        decode.code_share,
    )
