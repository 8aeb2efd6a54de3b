"""A tier that is dead, stopped or busy. `timeout` is an hour where returning at all is the proof."""

import threading

import pytest
import torch

from kvhal import TensorStore
from kvhal.tiers import health
from kvhal.tiers.disk import DiskTier
from kvhal.tiers.tier import AbandonedReadError
from tests.engine.rig import CHUNK, RECORD_BYTES, Rig, eventually, records_in, tokens_of

PROMPT = tokens_of(1, 8)
NEVER = "1h"


@pytest.fixture
def no_idle_probes(monkeypatch):
    """So that it is the request that finds out."""
    monkeypatch.setattr(health, "RETRY_S", 3600)


def fill(device, prompts, **settings):
    with Rig(device, **settings) as rig:
        for prompt in prompts:
            assert rig.store(prompt).tokens == len(prompt)


@pytest.mark.parametrize("fault", ["dead", "stopped"])
def test_the_disk_gets_a_prompt_many_times_the_pool_whatever_the_remote_does(
    cpu, open_rig, remote, tmp_path, fault
):
    prompt, small = tokens_of(1, 30), {"memory_size": f"{6 * RECORD_BYTES}B", "timeout": NEVER}
    rig = open_rig(cpu, disk_path=tmp_path, remote_url=remote.url, **small)
    remote.dead = fault == "dead"
    if fault == "stopped":
        remote.stop()
    assert rig.store(prompt).tokens == len(prompt)
    eventually(lambda: len(records_in(tmp_path)) == 30)
    assert open_rig(cpu, disk_path=tmp_path).restore(prompt).tokens_by_tier == {"disk": len(prompt)}


def test_the_remote_serves_a_restore_when_the_disk_stops_under_it(
    cpu, open_rig, remote, tmp_path, monkeypatch, python_reads
):
    fill(cpu, [PROMPT], disk_path=tmp_path, remote_url=remote.url)
    rig, over = open_rig(cpu, disk_path=tmp_path, remote_url=remote.url, timeout=NEVER), threading.Event()
    for name in ("read", "contains"):
        method = getattr(DiskTier, name)
        monkeypatch.setattr(DiskTier, name, lambda *given, run=method: over.wait() and run(*given))
    try:
        assert rig.restore(PROMPT).tokens_by_tier == {"remote": len(PROMPT)}
    finally:
        over.set()
    rig.assert_idle()
    assert rig.restore(PROMPT).tokens_by_tier == {"memory": len(PROMPT)}


def test_a_long_look_up_is_asked_in_parts_side_by_side(cpu, open_rig, tmp_path, monkeypatch):
    """On NFS each key is a round trip."""
    fill(cpu, [PROMPT], disk_path=tmp_path)
    stored, keys = bytes.fromhex(records_in(tmp_path)[0].stem), [bytes([at]) * 48 for at in range(256)]
    keys[70] = keys[255] = stored
    store, contains, all_ask = (
        open_rig(cpu, disk_path=tmp_path).cache.executor.store,
        DiskTier.contains,
        threading.Barrier(4),
    )

    def together(tier, keys):
        if len(keys) > 1:  # Not a probe.
            all_ask.wait(60)
        return contains(tier, keys)

    monkeypatch.setattr(DiskTier, "contains", together)
    assert store.locate(keys) == ["disk" if key == stored else None for key in keys]


@pytest.mark.usefixtures("no_idle_probes")
@pytest.mark.parametrize("first", ["lookup", "restore"])
def test_a_stopped_tier_holds_up_one_request_and_costs_no_hit_in_memory(cpu, open_rig, remote, first):
    fill(cpu, [PROMPT], remote_url=remote.url)
    rig, start = open_rig(cpu, remote_url=remote.url, timeout=NEVER), PROMPT[: 3 * CHUNK]
    assert rig.restore(start).tokens_by_tier == {"remote": len(start)}
    rig.assert_idle()
    remote.stop()
    if first == "lookup":
        assert rig.shard.lookup(PROMPT) == len(start)
    else:
        result = rig.restore(PROMPT)
        assert (result.tokens_by_tier, result.failure) == ({"memory": len(start)}, "timeout")
    asked = remote.calls["contains"], remote.calls["read"]
    assert rig.shard.lookup(PROMPT) == rig.restore(PROMPT).tokens == len(start)
    assert (remote.calls["contains"], remote.calls["read"]) == asked
    assert (rig.count("tier_errors.remote"), rig.count("tier_healthy.remote")) == (1, 0)
    remote.resume()
    eventually(lambda: rig.shard.lookup(PROMPT) == len(PROMPT))
    assert rig.restore(PROMPT).tokens_by_tier == {"memory": len(start), "remote": len(PROMPT) - len(start)}


@pytest.mark.parametrize("fault", ["dead", "stopped"])
def test_an_idle_tier_is_probed_so_that_no_request_has_to_find_out(cpu, open_rig, remote, monkeypatch, fault):
    monkeypatch.setattr(health, "RETRY_S", 0.1)
    rig = open_rig(cpu, remote_url=remote.url, timeout=NEVER)
    assert rig.count("tier_healthy.remote") == 1
    remote.dead = fault == "dead"
    if fault == "stopped":
        remote.stop()
    eventually(lambda: rig.count("tier_healthy.remote") == 0)
    remote.dead = False
    remote.resume()
    eventually(lambda: rig.count("tier_healthy.remote") == 1)


def test_time_in_the_queue_does_not_count_against_a_busy_tier(cpu, open_rig, remote):
    prompts = [tokens_of(name, 8) for name in range(4)]
    fill(cpu, prompts, remote_url=remote.url)
    remote.delays_s["read"] = 0.3
    rig = open_rig(cpu, remote_url=remote.url, timeout="1s")
    results = rig.restore_together(prompts)
    assert [result.tokens_by_tier for result in results] == [{"remote": 8 * CHUNK}] * 4
    assert max(result.seconds for result in results) > 2
    assert (rig.count("tier_errors.remote"), rig.count("tier_healthy.remote")) == (0, 1)


def test_a_read_that_takes_long_is_awaited_while_the_tier_answers_probes(cpu, open_rig, remote):
    fill(cpu, [prompt := tokens_of(1, 1)], remote_url=remote.url)
    remote.delays_s["read"] = 3 * health.SILENCE_S
    assert open_rig(cpu, remote_url=remote.url).restore(prompt).tokens_by_tier == {"remote": CHUNK}


def test_a_tier_whose_every_answer_is_slow_comes_into_use(cpu, open_rig, remote):
    fill(cpu, [prompt := tokens_of(1, 1)], remote_url=remote.url)
    remote.delays_s["contains"] = 1.5 * health.SILENCE_S
    rig = open_rig(cpu, remote_url=remote.url)
    eventually(lambda: remote.calls["contains"] > 4 and rig.shard.lookup(prompt) == CHUNK)
    assert rig.restore(prompt).tokens_by_tier == {"remote": CHUNK}


def test_a_tensor_store_gives_up_on_a_stopped_tier_and_not_on_a_busy_one(cpu, remote):
    tensor = torch.arange(8)
    with TensorStore(cpu, remote_url=remote.url, timeout=NEVER) as tensors:
        tensors.put("name", tensor)
        remote.delays_s["read"] = health.SILENCE_S
        assert torch.equal(tensors.get("name"), tensor)
        remote.stop()
        assert tensors.get("name") is None
        with pytest.raises(OSError, match="remote tier"):
            tensors.put("name", tensor + 1)


def test_the_late_bytes_of_an_abandoned_read_reach_no_other_record(cpu, open_rig, remote, monkeypatch):
    fill(cpu, [PROMPT[:CHUNK]], remote_url=remote.url)
    rig, buffers = open_rig(cpu, remote_url=remote.url, memory_size=f"{4 * RECORD_BYTES}B"), []

    def abandon(_key, into):
        buffers.append(into)
        raise AbandonedReadError("it gave up")

    monkeypatch.setattr(rig.cache.executor.store.tiers[0].tier, "read", abandon)
    assert rig.restore(PROMPT[:CHUNK]).failure == "timeout"
    assert rig.store(other := tokens_of(2, 3)).tokens == len(other)
    (buffer,) = buffers
    buffer[:] = bytes(len(buffer))
    assert rig.restore(other).tokens_by_tier == {"memory": len(other)}
