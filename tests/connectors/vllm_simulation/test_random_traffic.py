"""Seeded arrivals, preemptions, aborts, late copies and failed loads; the threads' timing is left to chance.

SIMULATION_STEPS sets the length of each run.
"""

import os
import random

import pytest

from kvhal.connectors.vllm.saves import Saver
from kvhal.hal import DeviceError, Stream
from tests.connectors.vllm_simulation.engine import FULL, HYBRID, continue_sequence
from tests.tiny_models import random_prompt

STEPS = int(os.environ.get("SIMULATION_STEPS", "1500"))
# A request that waits this many steps, in a queue of at most a dozen, hangs.
MOST_STEPS_FOR_A_REQUEST = 20_000


def damage_a_record(folder, chance):
    if records := sorted(folder.glob("*/*/*.kv")):
        for record in chance.sample(records, min(len(records), 3)):
            try:
                with open(record, "r+b") as file:
                    file.seek(4096 + chance.randrange(256))
                    file.write(b"damage")
            except FileNotFoundError:
                pass
        chance.choice(records).unlink(missing_ok=True)


def run_traffic(engine, folder, seed, steps):
    chance = random.Random(seed)
    history = [random_prompt(seed * 100 + number, 200) for number in range(12)]
    live = {}
    for step in range(steps):
        if len(live) < 12 and chance.random() < 0.15:
            earlier = chance.choice(history)
            length = chance.choice([32, 33, 63, 64, 65, 96, 128, 129, 160, 200])
            prompt = earlier[:length] + random_prompt(chance.random(), chance.choice([0, 0, 1, 20, 40]))
            salt, max_tokens = chance.choice([None, None, None, "tenant"]), chance.choice([1, 2, 20, 120])
            live[engine.add(prompt, max_tokens, salt)] = step
            if chance.random() < 0.1:  # The next turn of a chat starts with this one's answer.
                history[chance.randrange(12)] = continue_sequence(prompt, salt, max_tokens)[0]
        loading = [request for request in live if request.status.name == "WAITING_FOR_REMOTE_KVS"]
        if loading and chance.random() < 0.01:
            engine.abort(chance.choice(loading))
        elif live and chance.random() < 0.01:
            engine.abort(chance.choice(list(live)))
        if chance.random() < 0.02:
            damage_a_record(folder, chance)
        if chance.random() < 0.01:
            chance.choice(engine.ranks).device.faults.failing_work = 1
        engine.step()
        live = {request: since for request, since in live.items() if not request.is_finished()}
        assert step - min(live.values(), default=step) < MOST_STEPS_FOR_A_REQUEST, "a request hangs"


def start(start_engine, folder, seed, **options):
    settings = {"memory_size": "320KiB", "disk_path": str(folder), "disk_size": "3MiB", "save_decode": True}
    return start_engine(seed=seed, most_late_steps=40, blocks=40, **settings, **options)


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (1, {"groups": FULL}),
        (2, {"groups": HYBRID}),
        (3, {"groups": FULL, "drafts": 3, "replicas": 2, "prefix_caching": False}),
        (4, {"groups": HYBRID, "drafts": 2, "asynchronous": False}),
    ],
    ids=["full", "hybrid", "drafts-replicated-no-prefix-cache", "hybrid-drafts-synchronous"],
)
def test_no_request_reads_a_wrong_byte_or_hangs_and_nothing_leaks(start_engine, tmp_path, seed, options):
    engine = start(start_engine, tmp_path, seed, **options)
    wanted = ["preempted", "aborted while loading", "restored_tokens.memory", "restored_tokens.disk"]
    wanted += ["failed_restores.corrupt", "failed_restores.device_error", "evicted_records"]
    wanted += ["rejected drafts"] * ("drafts" in options)
    run_traffic(engine, tmp_path, seed, STEPS)
    # What a run meets depends on the threads' timing, so it goes on until it has met everything.
    for extra_seed in range(100, 140):
        if not (unmet := [name for name in wanted if not engine.counts[name]]):
            break
        run_traffic(engine, tmp_path, extra_seed, 500)
    assert unmet == []
    engine.assert_nothing_leaked()
    print({name: count for name, count in engine.counts.items() if "pool" not in name})


def release_blocks_at_once(monkeypatch):
    start = Saver.start

    def start_unpinned(saver, *arguments):
        before = set(saver._in_flight)
        start(saver, *arguments)
        for number in saver._in_flight.keys() - before:
            saver.block_pool.free_blocks(saver._in_flight[number].blocks)
            saver._in_flight[number].blocks = []

    monkeypatch.setattr(Saver, "start", start_unpinned)


def ignore_stream_waits(monkeypatch):
    monkeypatch.setattr(Stream, "wait", lambda stream, event: None)


def hide_failed_loads(monkeypatch):
    monkeypatch.setattr("kvhal.connectors.vllm.worker.Worker.take_failed_blocks", lambda worker: set())


@pytest.mark.parametrize("fault", [release_blocks_at_once, ignore_stream_waits, hide_failed_loads])
def test_the_simulation_catches_a_faulty_connector(start_engine, tmp_path, monkeypatch, fault):
    engine = start(start_engine, tmp_path, seed=5)
    fault(monkeypatch)
    with pytest.raises(DeviceError, match="wrong bytes"):
        run_traffic(engine, tmp_path, seed=5, steps=20_000)
