"""Users who chat about a long text each, with more KV between them than the engine or the pool holds."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks import hits
from benchmarks.models import require_same, small_llama, text
from benchmarks.row import Row, UnprovenError
from benchmarks.servers import LMCACHE_MODES, Engine, Rig, kvhal_connector
from kvhal.admin.verify.client import Completion
from kvhal.admin.verify.metrics import Delta
from kvhal.bench.timing import Spread

USERS, TURNS, ROUNDS = 8, 4, 3
TEXT_TOKENS, TURN_TOKENS, NEW_TOKENS = 4096, range(32, 128), 4
MEAN_PAUSE_S = 1.0
LEAST_HIT_SHARE = 0.95


class Turn(NamedTuple):
    pause_s: float
    prompt: list[int]
    reusable_tokens: int
    """The whole of the user's previous prompt."""


def rows(rig: Rig) -> list[Row]:
    # Much KV for each operation, so that a CPU's slow arithmetic does not hide the cache.
    model = small_llama(rig.folder, layers=4, hidden=256, mlp=256, heads=4, kv_heads=4)
    working_set = USERS * TEXT_TOKENS  # Before the first turn; it only grows.
    pool_bytes = working_set // 2 * model.token_bytes
    sizes = {"longest_tokens": TEXT_TOKENS + TURNS * TURN_TOKENS.stop + 128, "kv_tokens": working_set // 4}
    ours = kvhal_connector(memory_size=f"{pool_bytes}B", disk_path=str(rig.folder / "kvhal"))
    engines = {"kvhal": rig.engine("chats-kvhal", model, ours, **sizes)}
    for mode in LMCACHE_MODES:
        adapter = {"type": hits.LMCACHE_DISK, "base_path": str(rig.folder / mode)}
        # By default it keeps its pool too full for a read from disk, and then misses.
        peer = rig.lmcache(mode, pool_bytes, "disk", adapter, "--l2-store-policy", "skip_l1")
        engines[f"LMCache, {mode}"] = rig.engine(f"chats-{mode}", model, peer, **sizes)

    generator = random.Random(0)
    texts = [text(generator, TEXT_TOKENS) for _ in range(USERS)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda engine: _read(engine, texts), engines.values()))
    before, order = engines["kvhal"].scrape(), list(engines)
    means, tails, shares = ({name: list[float]() for name in engines} for _ in range(3))
    all_ms = {name: list[float]() for name in engines}
    for _ in range(ROUNDS):
        chats, answers = [_chat(generator, opening) for opening in texts], []
        reusable = [turn.reusable_tokens for chat in chats for turn in chat]
        for name in order:
            answers.append(completions := _play(engines[name], chats))
            all_ms[name] += (first_ms := [1e3 * completion.first_token_s for completion in completions])
            means[name].append(statistics.fmean(first_ms))
            tails[name].append(p95(first_ms))
            shares[name].append(100 * sum(one.cached_tokens or 0 for one in completions) / sum(reusable))
        for one, *others in zip(*answers, strict=True):
            for other in others:
                require_same(one.steps, other.steps)
        order.append(order.pop(0))
    _require_real_hits(Delta(before, engines["kvhal"].scrape()))
    share = statistics.fmean(shares["kvhal"])
    return [
        _row("mean", means, {name: statistics.fmean(times) for name, times in all_ms.items()}),
        _row("p95", tails, {name: p95(times) for name, times in all_ms.items()}),
        Row(
            measure=f"{USERS} users' chats: reusable tokens hit",
            unit="%",
            figures={name: Spread.of(values) for name, values in shares.items()},
            result=f"{share:.1f}%",
            target=f"≥ {LEAST_HIT_SHARE:.0%}",
            met=share >= 100 * LEAST_HIT_SHARE,
        ),
    ]


def _read(engine: Engine, texts: list[list[int]]) -> None:
    engine.await_start()
    for opening in texts:
        engine.client.complete(opening, 1)


def _chat(generator: random.Random, prompt: list[int]) -> list[Turn]:
    """Its replies are scripted too, so that every contender gets the same prompts."""
    turns = []
    for _ in range(TURNS):
        known, prompt = len(prompt), prompt + text(generator, generator.choice(TURN_TOKENS))
        turns.append(Turn(generator.uniform(0, 2 * MEAN_PAUSE_S), prompt, known))
    return turns


def _play(engine: Engine, chats: list[list[Turn]]) -> list[Completion]:
    def take(turn: Turn) -> Completion:
        time.sleep(turn.pause_s)
        return engine.client.complete(turn.prompt, NEW_TOKENS)

    with ThreadPoolExecutor(len(chats)) as users:
        return [one for turns in users.map(lambda chat: list(map(take, chat)), chats) for one in turns]


def _require_real_hits(delta: Delta) -> None:
    """vLLM counts a token as cached even if its load then fails."""
    restored = delta.increases("restored_tokens")
    offered = delta.increase("vllm:external_prefix_cache_hits")
    if delta.increases("failed_restores") or sum(restored.values()) < offered or not restored.get("disk"):
        raise UnprovenError(f"kvhal offered {offered} tokens, and restored {restored}")


def p95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


def _row(what: str, by_round: dict[str, list[float]], overall: dict[str, float]) -> Row:
    ours, theirs = overall["kvhal"], min(taken for name, taken in overall.items() if name != "kvhal")
    return Row(
        measure=f"{USERS} users' chats: {what} time to first token",
        unit="ms",
        figures={name: Spread.of(values) for name, values in by_round.items()},
        result=f"{ours:.0f} against {theirs:.0f} ms over all {ROUNDS * USERS * TURNS} turns",
        target="below LMCache's",
        met=ours < theirs,
    )
