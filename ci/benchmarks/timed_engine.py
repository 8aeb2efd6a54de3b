"""Real vLLM in this process, with a stopwatch round every hook of the connector. `step_cost` runs it.

The model runs between the hooks, so they start with cold processor caches, as they do in service.
"""

import inspect
import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group

from benchmarks.models import text
from benchmarks.row import UnprovenError
from benchmarks.servers import BLOCK_TOKENS, CHUNK_TOKENS

STEPS = 80


class Stopwatch:
    def __init__(self) -> None:
        self.by_hook = Counter[str]()
        self._inside = False

    def attach(self, connector: Any, side: str) -> None:
        for name, _ in inspect.getmembers(type(connector), inspect.isfunction):
            if not name.startswith("_"):
                setattr(connector, name, self._timed(f"{side}.{name}", getattr(connector, name)))

    def _timed(self, name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            if self._inside:
                return hook(*arguments, **options)
            self._inside = True
            started = time.perf_counter_ns()
            result = hook(*arguments, **options)
            taken = time.perf_counter_ns() - started
            self._inside = False
            self.by_hook[name] += taken
            return result

        return timed


def main(model: str, requests: int, result: Path) -> None:
    room = CHUNK_TOKENS + BLOCK_TOKENS
    settings = {"memory_size": "256MiB", "disk_path": str(result.parent / "kvhal")}
    engine = LLM(
        model,
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        disable_log_stats=False,
        block_size=BLOCK_TOKENS,
        max_model_len=room,
        max_num_seqs=requests,
        max_num_batched_tokens=8192,
        num_gpu_blocks_override=requests * room // BLOCK_TOKENS + 8,
        kv_cache_memory_bytes=256 << 20,
        gpu_memory_utilization=0.05,
        kv_transfer_config=KVTransferConfig(
            kv_connector="KVHalConnector", kv_role="kv_both", kv_connector_extra_config=settings
        ),
    ).llm_engine
    stopwatch, generator = Stopwatch(), random.Random(0)
    stopwatch.attach(engine.engine_core.engine_core.scheduler.connector, "scheduler")
    stopwatch.attach(get_kv_transfer_group(), "worker")
    sampling = SamplingParams(max_tokens=BLOCK_TOKENS - 4, ignore_eos=True, temperature=0, detokenize=False)
    for number in range(requests):
        engine.add_request(str(number), {"prompt_token_ids": text(generator, CHUNK_TOKENS + 2)}, sampling)
    while len(engine.step()) < requests:  # Until each has stored its chunk, and all decode.
        pass
    get_kv_transfer_group()._worker.cache.flush()
    steps = []
    for _ in range(4 + STEPS):
        stopwatch.by_hook = Counter()
        if len(outputs := engine.step()) != requests or any(output.finished for output in outputs):
            raise UnprovenError(f"a step did not decode all {requests} requests")
        steps.append(stopwatch.by_hook)
    steps = steps[4:]
    if not all(step["scheduler.build_connector_meta"] and step["worker.start_load_kv"] for step in steps):
        raise UnprovenError("the stopwatch missed the connector's hooks")
    for name in steps[0]:
        print(f"{statistics.median(step[name] for step in steps) / 1e3:6.1f} µs  {name}")
    result.write_text(json.dumps([step.total() / 1e3 for step in steps]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
