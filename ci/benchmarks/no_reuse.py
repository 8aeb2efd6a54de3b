"""What the connector costs traffic that never hits: paired rounds against an engine with no connector."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.models import SMOLLM2, require_same, small_llama, text
from benchmarks.row import Row, UnprovenError
from benchmarks.servers import CHUNK_TOKENS, Engine, Model, Rig, kvhal_connector
from kvhal.admin.verify.answers import Step
from kvhal.admin.verify.metrics import Delta
from kvhal.bench.timing import Spread

FEWEST_ROUNDS = 200
PRECISION = 0.007
"""Rounds go on until both intervals reach this far at most from their estimates, wherever those lie."""
WARM_UP_ROUNDS = 4
NEW_TOKENS = 4
USERS = 2
POOL_CHUNKS = 43
"""It fills early, so that most stores evict."""
MARGIN = 0.02


def rows(rig: Rig) -> list[Row]:
    return _measure(rig, "SmolLM2", SMOLLM2, chunks=1, most_rounds=250)


def rows_of_a_small_model(rig: Rig) -> list[Row]:
    """Two of SmolLM2's 30 layers: as much KV for each operation, and fixed costs that weigh 15 times more."""
    model = small_llama(rig.folder, layers=2, hidden=576, mlp=1536, heads=9, kv_heads=3)
    return _measure(rig, "2 layers", model, chunks=2, most_rounds=1000)


def _measure(rig: Rig, label: str, model: Model, *, chunks: int, most_rounds: int) -> list[Row]:
    prompt_tokens = chunks * CHUNK_TOKENS + 4
    connectors = {
        "kvhal": kvhal_connector(memory_size=f"{POOL_CHUNKS * CHUNK_TOKENS * model.token_bytes}B"),
        "no connector": None,
    }
    # One prompt to a step, so that the order of the steps does not depend on how the requests arrive.
    flags = ("--max-num-batched-tokens", prompt_tokens + USERS)
    engines = {
        name: rig.engine(
            f"no-reuse-{chunks}-{number}", model, connector, *flags, longest_tokens=1024, kv_tokens=4096
        )
        for number, (name, connector) in enumerate(connectors.items())
    }
    for engine in engines.values():
        engine.await_start()
    before, generator, order = engines["kvhal"].scrape(), random.Random(0), list(engines)
    first_ms: dict[str, list[float]] = {name: [] for name in engines}
    rates: dict[str, list[float]] = {name: [] for name in engines}
    with ThreadPoolExecutor(USERS) as threads:
        for number in range(WARM_UP_ROUNDS + most_rounds):
            prompts, answers = [text(generator, prompt_tokens) for _ in range(USERS)], []
            for name in order:
                first_s, whole_s, steps = _burst(engines[name], prompts, threads)
                answers.append(steps)
                if number >= WARM_UP_ROUNDS:
                    first_ms[name].append(1e3 * first_s)
                    rates[name].append(USERS * (prompt_tokens + NEW_TOKENS) / whole_s)
            for ours, theirs in zip(*answers, strict=True):
                require_same(ours, theirs)
            order.reverse()
            if is_precise(*first_ms.values()) and is_precise(*rates.values()):
                break
    stored = Delta(before, engines["kvhal"].scrape()).increase("stored_tokens")
    if stored != (sent := (number + 1) * USERS * chunks * CHUNK_TOKENS):
        raise UnprovenError(f"kvhal stored {stored} of {sent} tokens, so it did not do all its work")
    return [
        _row(f"{label}: time to first token", "ms", first_ms),
        _row(f"{label}: throughput", "tokens/s", rates),
    ]


def change_interval(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean of the pairs' ratios less 1, and the ends of its 95% confidence interval."""
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    mean = statistics.fmean(logs)
    half = 2.0 * statistics.stdev(logs) / math.sqrt(len(logs))  # Student's t, for 60 pairs or more.
    return math.expm1(mean), math.expm1(mean - half), math.expm1(mean + half)


def is_precise(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    if len(ours) < FEWEST_ROUNDS:
        return False
    _, low, high = change_interval(ours, theirs)
    return math.log1p(high) - math.log1p(low) <= 2 * PRECISION


def _burst(
    engine: Engine, prompts: list[list[int]], threads: ThreadPoolExecutor
) -> tuple[float, float, list[list[Step]]]:
    started = time.monotonic()
    completions = list(threads.map(lambda prompt: engine.client.complete(prompt, NEW_TOKENS), prompts))
    whole_s = time.monotonic() - started
    if any(completion.cached_tokens for completion in completions):
        raise UnprovenError(f"{engine.name} hit, on traffic that should have no reuse")
    first_s = statistics.fmean(completion.first_token_s for completion in completions)
    return first_s, whole_s, [completion.steps for completion in completions]


def _row(what: str, unit: str, values: dict[str, list[float]]) -> Row:
    change, low, high = change_interval(values["kvhal"], values["no connector"])
    return Row(
        measure=f"No reuse, {what}",
        unit=unit,
        figures={name: Spread.of(rounds) for name, rounds in values.items()},
        result=f"{change:+.1%} (95% interval {low:+.1%} to {high:+.1%}, {len(values['kvhal'])} pairs)",
        target=f"the interval within {MARGIN:.0%}",
        met=low >= -MARGIN and high <= MARGIN,
    )
