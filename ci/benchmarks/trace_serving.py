"""The trace's opening under vLLM, scaled down to a tiny model: kvhal, LMCache and no cache."""

import itertools
import random
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import trace_file
from benchmarks.chats import p95
from benchmarks.models import require_same, small_llama, text
from benchmarks.row import Row, UnprovenError
from benchmarks.servers import BLOCK_TOKENS, CHUNK_TOKENS, LMCACHE_MODES, Engine, Rig, kvhal_connector
from kvhal.admin.verify.client import Completion
from kvhal.admin.verify.metrics import Delta
from kvhal.bench.timing import Spread

REQUESTS = 500
SCALE = 16
"""How many of the trace's tokens one token stands for."""
KV_TOKENS = 16_384
MEASURE = "Mooncake's trace under vLLM"
STATISTICS: dict[str, Callable[[list[float]], float]] = {"mean": statistics.fmean, "p95": p95}
TIME_TARGET, HIT_TARGET = "below LMCache's", "no fewer than LMCache"

Prompt = list[int]


def rows(trace: Path | None, rig: Rig) -> list[Row]:
    if trace is None:
        return [Row(measure=MEASURE, result=trace_file.ABSENT, target=TIME_TARGET, met=None)]
    requests = trace_file.read(trace)[:REQUESTS]
    bursts = [
        list(map(scaled, burst)) for _, burst in itertools.groupby(requests, lambda one: one.arrival_ms)
    ]
    lengths = [len(prompt) for burst in bursts for prompt in burst]
    engines = _start(lengths, rig)
    before = engines["kvhal"].scrape()
    completions = _play(engines, bursts)
    _require_real_hits(Delta(before, engines["kvhal"].scrape()))
    for name in engines:
        for plain, cached in zip(completions["no cache"], completions[name], strict=True):
            require_same(plain.steps, cached.steps)
    first_ms = {name: [1e3 * one.first_token_s for one in all_] for name, all_ in completions.items()}
    found = [
        _time_row(what, {name: statistic(times) for name, times in first_ms.items()})
        for what, statistic in STATISTICS.items()
    ]
    hits = {name: sum(one.cached_tokens or 0 for one in all_) for name, all_ in completions.items()}
    return [*found, _hit_row({name: 100 * tokens / sum(lengths) for name, tokens in hits.items()})]


def scaled(request: trace_file.Request) -> Prompt:
    """Prompts share a prefix exactly where the trace's do."""
    blocks = (text(random.Random(block), trace_file.BLOCK_TOKENS // SCALE) for block in request.block_ids)
    return list(itertools.chain(*blocks))[: -(-request.tokens // SCALE)]


def _start(lengths: list[int], rig: Rig) -> dict[str, Engine]:
    """Each cache has memory for every prompt, and no lower tier."""
    model = small_llama(rig.folder, layers=2, hidden=256, mlp=256, heads=2, kv_heads=2)
    pool_bytes = sum(lengths) * model.token_bytes * 3 // 2
    connectors = {"kvhal": kvhal_connector(memory_size=f"{pool_bytes}B"), "no cache": None}
    sizes = {"longest_tokens": max(lengths) + BLOCK_TOKENS, "kv_tokens": KV_TOKENS}
    engines = {name: rig.engine(f"trace-{name}", model, one, **sizes) for name, one in connectors.items()}
    for mode in LMCACHE_MODES:
        engines[f"LMCache, {mode}"] = rig.engine(
            f"trace-{mode}", model, rig.lmcache(mode, pool_bytes), **sizes
        )
    for engine in engines.values():
        engine.await_start()
        engine.client.complete(text(random.Random("warm-up"), 2 * CHUNK_TOKENS), 1)
    return engines


def _play(engines: dict[str, Engine], bursts: list[list[Prompt]]) -> dict[str, list[Completion]]:
    """Each engine in turn gets a burst's requests at once. Each burst starts one engine later."""
    completions, order = {name: list[Completion]() for name in engines}, list(engines)
    with ThreadPoolExecutor(max(map(len, bursts))) as users:
        for burst in bursts:
            for name in order:
                completions[name] += users.map(partial(engines[name].client.complete, new_tokens=1), burst)
            order.append(order.pop(0))
    return completions


def _require_real_hits(delta: Delta) -> None:
    """vLLM counts a token as cached even if its load then fails."""
    restored = sum(delta.increases("restored_tokens").values())
    offered = delta.increase("vllm:external_prefix_cache_hits")
    if delta.increases("failed_restores") or not 0 < offered <= restored:
        raise UnprovenError(f"kvhal offered {offered} tokens, and restored {restored}")


def _time_row(what: str, ms: dict[str, float]) -> Row:
    theirs = min(ms[f"LMCache, {mode}"] for mode in LMCACHE_MODES)
    return Row(
        measure=f"{MEASURE}: {what} time to first token",
        unit="ms",
        figures={name: Spread.of([value]) for name, value in ms.items()},
        result=f"{ms['kvhal'] / theirs:.2f} of LMCache's, {ms['kvhal'] / ms['no cache']:.2f} of no cache's",
        target=TIME_TARGET,
        met=ms["kvhal"] < theirs,
    )


def _hit_row(percent: dict[str, float]) -> Row:
    theirs = max(percent[f"LMCache, {mode}"] for mode in LMCACHE_MODES)
    return Row(
        measure=f"{MEASURE}: prompt tokens hit",
        unit="%",
        figures={name: Spread.of([value]) for name, value in percent.items()},
        result=f"{percent['kvhal']:.1f}% against {theirs:.1f}%",
        target=HIT_TARGET,
        met=percent["kvhal"] >= theirs,
    )
