"""When a step or a request waits, and that a slow or faulty tier holds up nothing else."""

import threading

import pytest
from vllm.v1.request import RequestStatus

from kvhal.connectors.vllm import worker
from kvhal.tiers.disk import DiskTier
from tests.connectors.vllm_simulation.engine import CHUNK, FULL, HYBRID, PROMPT, RECORD_BYTES
from tests.tiny_models import random_prompt


def test_the_scheduler_keeps_serving_while_a_look_up_hangs(start_engine, tmp_path, monkeypatch):
    engine, answer, threads = start_engine(disk_path=str(tmp_path), timeout="1h"), threading.Event(), set()

    def hang(tier, keys):
        threads.add(threading.current_thread())
        answer.wait()
        return [False] * len(keys)

    engine.serve(PROMPT)
    engine.forget_device_cache()
    monkeypatch.setattr(DiskTier, "contains", hang)
    try:
        stuck, hit = engine.add(random_prompt(1, 100)), engine.add(PROMPT)
        engine.run_until(lambda: hit.is_finished() and threads)
        assert not stuck.num_computed_tokens
        assert engine.counts["restored_tokens.memory"] == 4 * CHUNK
        assert threading.current_thread() not in threads
    finally:
        answer.set()
    engine.settle()
    assert stuck.status == RequestStatus.FINISHED_LENGTH_CAPPED


@pytest.mark.parametrize(("engines", "waits"), [(1, True), (2, False)])
def test_a_step_waits_for_a_load_only_if_no_other_engine_steps_with_it(
    start_engine, tmp_path, monkeypatch, engines, waits
):
    writer = start_engine(ranks=1, disk_path=str(tmp_path))
    writer.serve(PROMPT)
    writer.flush()
    engine = start_engine(
        ranks=1,
        disk_path=str(tmp_path),
        adjust=lambda config: setattr(config.parallel_config, "data_parallel_size", engines),
    )
    asked = []
    monkeypatch.setattr(worker, "wait", lambda futures, timeout_s, *_: asked.append(timeout_s))
    assert engine.serve(PROMPT) == {"disk": 4 * CHUNK}
    assert (worker._IDLE_WAIT_S in asked) == waits


def test_a_look_up_that_never_answers_falls_back_to_memory(start_engine, tmp_path, monkeypatch):
    engine, answer = start_engine(disk_path=str(tmp_path), timeout="200ms"), threading.Event()
    engine.serve(PROMPT[:70])
    engine.forget_device_cache()
    monkeypatch.setattr(DiskTier, "contains", lambda tier, keys: answer.wait() and [False] * len(keys))
    try:
        assert engine.serve(PROMPT) == {"memory": 2 * CHUNK}
    finally:
        answer.set()


@pytest.mark.parametrize("groups", [FULL, HYBRID], ids=["full", "hybrid"])
def test_a_listed_key_that_never_loads_is_not_retried_endlessly(start_engine, tmp_path, monkeypatch, groups):
    monkeypatch.setattr(DiskTier, "contains", lambda tier, keys: [True] * len(keys))
    engine = start_engine(groups=groups, disk_path=str(tmp_path))
    assert engine.serve(PROMPT) == {}
    assert 1 <= engine.counts["failed_restores.missing"] <= 2


def test_saves_for_a_stalled_tier_give_their_blocks_back_when_they_are_needed(
    start_engine, tmp_path, monkeypatch
):
    resume = threading.Event()
    monkeypatch.setattr(DiskTier, "write_many", lambda *_: resume.wait())
    settings = {"disk_path": str(tmp_path), "memory_size": f"{4 * RECORD_BYTES}B", "timeout": "1h"}
    engine = start_engine(ranks=1, blocks=12, **settings)
    try:
        requests = [engine.add(random_prompt(number, len(PROMPT))) for number in range(6)]
        engine.run_until(lambda: all(request.is_finished() for request in requests))
        assert engine.counts["unwritten_records.disk"] > 0
    finally:
        resume.set()
    engine.assert_nothing_leaked()


def test_a_queued_requests_hit_is_fetched_from_disk_before_its_turn(start_engine, tmp_path):
    first = start_engine(disk_path=str(tmp_path), ranks=1)
    first.serve(PROMPT)
    first.flush()
    engine = start_engine(disk_path=str(tmp_path), ranks=1)
    engine.scheduler.max_num_active_reqs = 0
    request = engine.add(PROMPT)
    engine.run_until(lambda: engine.counts["read_bytes.disk"] == 4 * RECORD_BYTES)
    assert (request.status, engine.counts["restored_bytes"]) == (RequestStatus.WAITING, 0)
    engine.scheduler.max_num_active_reqs = 1
    engine.settle()
    assert engine.counts["restored_tokens.memory"] == 4 * CHUNK
    assert engine.counts["read_bytes.disk"] == 4 * RECORD_BYTES


def test_a_step_waits_for_a_load_only_while_nothing_else_could_run(start_engine, monkeypatch):
    engine, waits = start_engine(ranks=1), []
    engine.serve(PROMPT)
    engine.forget_device_cache()
    monkeypatch.setattr("kvhal.connectors.vllm.worker.wait", lambda futures, *_: waits.append(len(futures)))
    engine.clock.held = True
    loading, other = engine.add(PROMPT), engine.add([5, 6, 7], max_tokens=20)
    engine.run_until(lambda: other.num_output_tokens >= 15)
    assert (loading.status, waits) == (RequestStatus.WAITING_FOR_REMOTE_KVS, [])
    engine.run_until(lambda: waits)
    assert (other.is_finished(), waits) == (True, [1])
    engine.clock.held = False
    engine.assert_nothing_leaked()
