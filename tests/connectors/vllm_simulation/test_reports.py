"""What an operator and a router are told: figures, metrics and KV events."""

from functools import partial

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm.distributed.kv_events import BlockRemoved, BlockStored

from tests.connectors.vllm_simulation.engine import (
    PROMPT,
    RECORD_BYTES,
)
from tests.tiny_models import random_prompt


def test_events_tell_a_router_what_each_tier_holds(start_engine, tmp_path):
    engine = start_engine(events=True, disk_path=str(tmp_path), memory_size=f"{8 * RECORD_BYTES}B")

    def held():
        media = {"GPU": {}, "CPU": {}, "STORAGE": {}}
        for event in engine.published:
            if isinstance(event, BlockStored):
                for place, block_hash in enumerate(event.block_hashes):
                    parent = [event.parent_block_hash, *event.block_hashes][place]
                    media[event.medium][block_hash] = (
                        parent,
                        list(event.token_ids[16 * place : 16 * place + 16]),
                    )
            elif isinstance(event, BlockRemoved):
                for block_hash in event.block_hashes:
                    del media[event.medium][block_hash]
        return media

    engine.serve(PROMPT)
    engine.flush()
    first = held()
    assert len(first["GPU"]) == 8
    assert first["CPU"] == first["STORAGE"] == first["GPU"]
    engine.serve(random_prompt(1, len(PROMPT)))
    engine.flush()
    second = held()
    assert second["STORAGE"] == second["GPU"]
    assert second["CPU"].keys() == second["GPU"].keys() - first["GPU"].keys()
    engine.scheduler.reset_connector_cache()
    engine.flush()
    assert held()["CPU"] == held()["STORAGE"] == {}


def test_a_metrics_error_does_not_stop_serving(start_engine):
    engine, registry = start_engine(), CollectorRegistry()
    kinds = {kind: partial(kind, registry=registry) for kind in (Counter, Gauge, Histogram)}
    metrics = engine.scheduler.connector.build_prom_metrics(
        engine.scheduler.vllm_config, kinds, ["engine"], {0: ["0"]}
    )
    metrics.observe({"stored_tokens": -1, "no_such_metric": 1, "restored_tokens.disk": 5})
    assert registry.get_sample_value("vllm:kvhal_restored_tokens_total", {"engine": "0", "tier": "disk"}) == 5


@pytest.mark.parametrize(("interval_s", "while_decoding"), [(3600, 0), (0, 7)])
def test_figures_come_now_and_then_while_decoding_and_always_at_the_end(
    start_engine, monkeypatch, interval_s, while_decoding
):
    monkeypatch.setattr("kvhal.connectors.vllm.meter._FIGURES_S", interval_s)
    engine = start_engine(ranks=1)
    request = engine.add([5, 6, 7], max_tokens=30)
    engine.run_until(lambda: request.num_output_tokens >= 10)
    engine.caches[0].executor.stats.add("stored_bytes", 7)
    engine.run_until(lambda: request.num_output_tokens >= 20)
    assert engine.counts["stored_bytes"] == while_decoding
    engine.settle()
    assert engine.counts["stored_bytes"] == 7
