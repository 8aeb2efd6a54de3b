"""For the hardware lane: a long hit from memory under vLLM, beside LMCache and vLLM's own offloaders.

The contenders run one after another, so that the device needs room for one engine. That engine has KV memory
for one prompt and two take turns, so a block that a restore left out would change the answer.
"""

import random
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks.models import small_llama, text
from benchmarks.row import Row, UnprovenError
from benchmarks.servers import CHUNK_TOKENS, LMCACHE_MODES, Engine, LMCacheServer, Model, Rig, kvhal_connector
from kvhal.admin.verify.answers import Step
from kvhal.admin.verify.metrics import Delta
from kvhal.bench.timing import Spread
from kvhal.errors import SetupError

ROUNDS = 3
PATIENCE_S = 240
SAVE_S = 2
"""The peers save in the background, and do not all say when they have."""
OFFLOADERS = {
    "OffloadingConnector": "offloading_connector.py",
    "SimpleCPUOffloadConnector": "simple_cpu_offload_connector.py",
}
# With no compiler at run time, FlashInfer's sampler and DeepGEMM stop the start. Neither is on a hit's path.
VARIABLES = {"HF_HUB_OFFLINE": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}


class Contender(NamedTuple):
    installed: bool
    connect: Callable[[Rig], Mapping[str, object] | LMCacheServer]
    variables: Mapping[str, str] = {}


class Times(NamedTuple):
    hit_ms: list[float]
    own_hit_ms: list[float]


def row(heading: Mapping[str, str], on_cpu: bool, tokens: int, folder: Path) -> Row:
    """Raises if kvhal's hit is not proven. A peer's failure is named in the row."""
    # The KV of Llama-3.1-8B under narrow layers, whose weights take seconds to make.
    shape = {"layers": 2 if on_cpu else 32, "hidden": 512, "mlp": 512, "heads": 8, "kv_heads": 8}
    model = small_llama(folder, **shape, head_size=128, longest_tokens=2 * tokens + CHUNK_TOKENS)
    dtype, token_bytes = ("float32", model.token_bytes) if on_cpu else ("bfloat16", model.token_bytes // 2)
    model = model._replace(token_bytes=token_bytes)
    times, absent = dict[str, Times](), dict[str, str]()
    for name, contender in _contenders(3 * tokens * token_bytes).items():
        if not contender.installed:
            absent[name] = "not installed"
            continue
        with Rig(folder, folder, PATIENCE_S) as rig:
            try:
                times[name] = _time_hits(_start(name, contender, model, dtype, tokens, rig), tokens)
            except (SetupError, UnprovenError) as error:
                absent[name] = f"failed ({rig.cause_of_death() or error})"
        if "kvhal" in absent:
            raise UnprovenError(f"kvhal {absent['kvhal']}")
    return summary(heading, times, absent)


def summary(heading: Mapping[str, str], times: Mapping[str, Times], absent: Mapping[str, str]) -> Row:
    figures = {name: Spread.of(one.hit_ms) for name, one in times.items()}
    peers = {name: spread.median for name, spread in figures.items() if name != "kvhal"}
    result, met = "no peer ran", None
    if peers:
        fastest, ours = min(peers, key=peers.__getitem__), figures["kvhal"].median
        result, met = f"{ours / peers[fastest]:.2f} of the fastest that ran, {fastest}", ours < peers[fastest]
    figures["vLLM's own hit"] = Spread.of(times["kvhal"].own_hit_ms)
    result = "<br>".join([result, *(f"{name}: {why}".replace("|", "/") for name, why in absent.items())])
    return Row(**heading, unit="ms", figures=figures, result=result, met=met)


def _contenders(pool_bytes: int) -> dict[str, Contender]:
    def named(connector: str, _rig: Rig, **settings: object) -> dict[str, object]:
        return {"kv_connector": connector, "kv_connector_extra_config": settings}

    contenders = {"kvhal": Contender(True, lambda _: kvhal_connector(memory_size=f"{pool_bytes}B"))}
    connectors = Path(find_spec("vllm").origin).parent / "distributed/kv_transfer/kv_connector/v1"
    for name, file in OFFLOADERS.items():
        connect = partial(named, name, cpu_bytes_to_use=pool_bytes)
        contenders[name] = Contender((connectors / file).exists(), connect)
    lmcache = find_spec("lmcache") is not None
    variables = {"LMCACHE_LOCAL_CPU": "true", "LMCACHE_MAX_LOCAL_CPU_SIZE": str(pool_bytes / 2**30)}
    contenders["LMCache, in process"] = Contender(lmcache, partial(named, "LMCacheConnectorV1"), variables)
    for mode in LMCACHE_MODES:
        contenders[f"LMCache, {mode}"] = Contender(
            lmcache, lambda rig, mode=mode: rig.lmcache(mode, pool_bytes)
        )
    return contenders


def _start(name: str, contender: Contender, model: Model, dtype: str, tokens: int, rig: Rig) -> Engine:
    flags = ["--dtype", dtype, "--max-model-len", tokens + CHUNK_TOKENS, "--enable-prefix-caching"]
    flags += ["--kv-cache-memory-bytes", (tokens + 2 * CHUNK_TOKENS) * model.token_bytes]
    engine = rig.vllm(name, model, contender.connect(rig), flags, {**VARIABLES, **contender.variables})
    engine.await_start()
    return engine


def _time_hits(engine: Engine, tokens: int) -> Times:
    prompts, answers = [text(random.Random(seed), tokens + 2) for seed in range(2)], []
    for prompt in prompts:
        engine.client.complete(prompt, 1)
        answers.append(engine.client.complete(prompt, 1).steps)
        time.sleep(SAVE_S)
    samples = [
        _proven_hit(engine, prompt, answer, tokens)
        for _ in range(1 + ROUNDS)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    return Times(*map(list, zip(*samples[len(prompts) :], strict=True)))


def _proven_hit(engine: Engine, prompt: list[int], answer: list[Step], tokens: int) -> tuple[float, float]:
    """The milliseconds of a hit through the connector, and of vLLM's own."""
    engine.client.complete(prompt[-3:], 2)  # Some connectors let go of blocks only in a later step.
    engine.forget_device_cache()
    before = engine.scrape()
    hit, own_hit = engine.client.complete(prompt, 1), engine.client.complete(prompt, 1)
    delta = Delta(before, engine.scrape())
    counted = [delta.increase(f"vllm:{kind}prefix_cache_hits") for kind in ("external_", "")]
    if counted != [tokens] * 2:
        raise UnprovenError(
            f"vLLM counted {counted} tokens from the connector and its own cache, not {tokens}"
        )
    if engine.name == "kvhal" and (restored := delta.increases("restored_tokens")) != {"memory": tokens}:
        raise UnprovenError(f"kvhal restored {restored}, not {tokens} tokens from memory")
    if hit.steps != answer:
        raise UnprovenError("a hit changed the answer")
    return 1e3 * hit.first_token_s, 1e3 * own_hit.first_token_s
