"""A tier that hangs, fails or crawls. A hang lasts until the test ends it, so returning is the proof.

tests/store/test_native_reads.py has the faults of reads that native code carries out.
"""

import errno
import fcntl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvhal.engine import executor
from kvhal.format import record
from kvhal.tiers import guard, health
from kvhal.tiers.disk import DiskTier
from kvhal_backends.sim import SimDevice
from tests.engine.rig import CHUNK, RECORD_BYTES, WAIT_S, Rig, eventually, records_in, tokens_of

pytestmark = pytest.mark.usefixtures("quick_retries", "python_reads")

PROMPT = tokens_of(1, 4)
TIMEOUT = "400ms"


@pytest.fixture
def folder(cpu, tmp_path):
    with Rig(cpu, disk_path=tmp_path) as rig:
        rig.store(PROMPT)
    return tmp_path


@pytest.fixture
def hang(monkeypatch, open_rig):
    """Makes the named methods of the disk tier block until the event is set."""
    over = threading.Event()

    def hang(*names):
        for name in names:
            method = getattr(DiskTier, name)
            monkeypatch.setattr(DiskTier, name, lambda *given, run=method: over.wait() and run(*given))
        return over

    yield hang
    over.set()


def test_a_hung_read_times_out_and_never_writes_to_a_reused_slot(device, open_rig, folder, hang):
    rig = open_rig(device, disk_path=folder, timeout=TIMEOUT, memory_size=f"{8 * RECORD_BYTES}B")
    over = hang("read")
    result = rig.restore(PROMPT)
    assert (result.tokens, result.failure, rig.count("tier_healthy.disk")) == (0, "timeout", 0)
    assert rig.count("pool_leased_bytes") == 4 * RECORD_BYTES
    # The recomputed prompt is cached in memory, though its reads still hang.
    assert rig.store(PROMPT).tokens == rig.restore(PROMPT).tokens == len(PROMPT)
    other = tokens_of(2, 4)
    assert rig.store(other).tokens == len(other)
    over.set()
    rig.assert_idle()
    assert rig.restore(other).tokens_by_tier == {"memory": len(other)}
    eventually(lambda: rig.count("tier_healthy.disk"))
    assert rig.restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}


def test_only_the_first_look_up_waits_for_a_hung_tier(cpu, open_rig, folder, hang):
    rig, other = open_rig(cpu, disk_path=folder, timeout=TIMEOUT), tokens_of(2, 2)
    rig.store(other)
    over = hang("contains", "read")
    assert [rig.shard.lookup(PROMPT) for _ in range(20)] == [0] * 20
    assert rig.restore(PROMPT).failure == "tier_error"
    assert rig.count("tier_errors.disk") == 1
    assert rig.shard.lookup(other) == rig.restore(other).tokens == len(other)
    over.set()
    eventually(lambda: rig.shard.lookup(PROMPT) == len(PROMPT))
    assert rig.restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}


def test_a_look_up_does_not_queue_behind_reads(cpu, open_rig, tmp_path, hang):
    prompt = tokens_of(1, 4 * guard.READS_AT_ONCE)
    with Rig(cpu, disk_path=tmp_path) as writer:
        writer.store(prompt)
    rig, over = open_rig(cpu, disk_path=tmp_path, timeout=f"{WAIT_S}s"), hang("read")
    restoring = rig.shard.restore(prompt, rig.allocate(prompt))
    eventually(lambda: rig.count("pool_leased_bytes") == 2 * guard.READS_AT_ONCE * RECORD_BYTES)
    assert rig.shard.lookup(prompt) == len(prompt)
    assert not restoring.done()
    over.set()
    assert restoring.result(WAIT_S).tokens_by_tier == {"disk": len(prompt)}


def test_reads_go_on_while_a_record_is_verified(cpu, open_rig, tmp_path, monkeypatch):
    prompt, read, verify = tokens_of(1, 2 * guard.READS_AT_ONCE), DiskTier.read, record.verify
    with Rig(cpu, disk_path=tmp_path) as writer:
        writer.store(prompt)
    keys, all_read = [], threading.Event()

    def count_and_read(tier, key, into):
        keys.append(key)
        if len(keys) == 2 * guard.READS_AT_ONCE:
            all_read.set()
        return read(tier, key, into)

    monkeypatch.setattr(DiskTier, "read", count_and_read)

    def verify_the_first_last(view, key, size_bytes):
        assert key != keys[0] or all_read.wait(WAIT_S)
        verify(view, key, size_bytes)

    monkeypatch.setattr(record, "verify", verify_the_first_last)
    assert open_rig(cpu, disk_path=tmp_path).restore(prompt).tokens_by_tier == {"disk": len(prompt)}


def test_a_tier_whose_reads_all_hang_stays_out_of_use_though_it_lists_keys(cpu, open_rig, folder, hang):
    rig, over = open_rig(cpu, disk_path=folder, timeout=TIMEOUT), hang("read")
    assert rig.restore(PROMPT).failure == "timeout"
    time.sleep(10 * health.RETRY_S)
    assert (rig.count("tier_healthy.disk"), rig.shard.lookup(PROMPT)) == (0, 0)
    over.set()
    eventually(lambda: rig.shard.lookup(PROMPT) == len(PROMPT))


def test_a_tier_stays_out_of_use_once_hung_look_ups_hold_all_their_threads(
    cpu, open_rig, folder, monkeypatch
):
    rig, over = open_rig(cpu, disk_path=folder, timeout=TIMEOUT), threading.Event()
    contains, hung = DiskTier.contains, threading.Semaphore(guard.LOOK_UPS_AT_ONCE)

    def hang_the_first(*given):
        if threading.current_thread().name.endswith("-ask") and hung.acquire(blocking=False):  # No probe.
            over.wait()
        return contains(*given)

    monkeypatch.setattr(DiskTier, "contains", hang_the_first)
    try:
        with ThreadPoolExecutor(guard.LOOK_UPS_AT_ONCE) as users:
            assert not any(users.map(rig.shard.lookup, [PROMPT] * guard.LOOK_UPS_AT_ONCE))
        time.sleep(10 * health.RETRY_S)
        assert rig.count("tier_healthy.disk") == 0
    finally:
        over.set()
    eventually(lambda: rig.shard.lookup(PROMPT) == len(PROMPT))


@pytest.mark.parametrize("faulty", [(DiskTier, "read", "blames_record"), (record, "verify")])
def test_an_unforeseen_error_in_a_read_ends_it_at_once(cpu, open_rig, folder, monkeypatch, faulty):
    for name in faulty[1:]:
        monkeypatch.setattr(faulty[0], name, lambda *_: 1 / 0)
    rig = open_rig(cpu, disk_path=folder, timeout="1h")
    assert rig.restore(PROMPT).failure == "tier_error"
    rig.assert_idle()


def test_a_key_that_is_listed_but_fails_every_load_is_not_offered_again(cpu, open_rig, folder, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "a bad sector")

    rig = open_rig(cpu, disk_path=folder)
    with monkeypatch.context() as patch:
        patch.setattr(DiskTier, "read", fail)
        assert rig.shard.lookup(PROMPT) == len(PROMPT)
        result = rig.restore(PROMPT)
        assert (result.tokens, result.failure) == (0, "tier_error")
        rig.assert_idle()
        eventually(lambda: rig.count("tier_healthy.disk"))
        assert rig.shard.lookup(PROMPT) < len(PROMPT)
    rig.store(PROMPT)
    rig.assert_idle()
    assert open_rig(cpu, disk_path=folder).restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}


def test_a_slow_tier_that_makes_progress_is_waited_for(cpu, open_rig, tmp_path, monkeypatch):
    for name in ("read", "write_many"):
        method = getattr(DiskTier, name)
        monkeypatch.setattr(DiskTier, name, lambda *given, run=method: time.sleep(0.04) or run(*given))
    prompt, settings = tokens_of(1, 32), {"timeout": TIMEOUT, "memory_size": f"{RECORD_BYTES}B"}
    with Rig(cpu, disk_path=tmp_path, **settings) as rig:
        stored = rig.shard.store(prompt, rig.compute(prompt))
    assert stored.result(0).tokens == len(prompt)
    result = open_rig(cpu, disk_path=tmp_path, **settings).restore(prompt)
    assert result.tokens_by_tier == {"disk": len(prompt)}
    assert result.seconds > 0.4


def test_saves_to_a_hung_tier_queue_to_a_bound_and_are_then_dropped(cpu, open_rig, tmp_path):
    rig = open_rig(cpu, disk_path=tmp_path, timeout=TIMEOUT, memory_size=f"{8 * RECORD_BYTES}B")
    with open(tmp_path / "kvhal-v1/ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)  # As a stopped process would hold it.
        for name in range(10):
            assert rig.store(tokens_of(name, 3)).tokens == rig.restore(tokens_of(name, 3)).tokens == 3 * CHUNK
        # Only the write that hangs keeps its slot.
        eventually(lambda: rig.count("pool_leased_bytes") == RECORD_BYTES)
        assert rig.count("unwritten_records.disk") == 29
        assert rig.count("tier_healthy.disk") == 0
        assert not rig.cache.flush()
    rig.assert_idle()
    assert (len(records_in(tmp_path)) >= 1, rig.count("tier_healthy.disk")) == (True, 1)
    rig.store(tokens_of(99, 3))
    rig.assert_idle()
    assert open_rig(cpu, disk_path=tmp_path).shard.lookup(tokens_of(99, 3)) == 3 * CHUNK


def test_a_connectors_save_stops_waiting_when_told_to_hurry(cpu, open_rig, tmp_path, hang):
    rig = open_rig(cpu, disk_path=tmp_path, timeout="1h", memory_size=f"{RECORD_BYTES}B")
    run_store, hurry = rig.shard.run_store, threading.Event()
    rig.shard.run_store = lambda job, after: run_store(job, after, hurry)
    hang("write_many")
    threading.Timer(0.1, hurry.set).start()
    result = rig.store(PROMPT)
    assert (result.tokens, result.failure) == (CHUNK, "no_room")
    assert rig.count("dropped_tokens.no_room") == 3 * CHUNK


def test_saves_behind_a_stuck_device_queue_to_a_bound(open_rig, monkeypatch):
    monkeypatch.setattr(executor, "_MOST_QUEUED_STORES", 3)
    rig = open_rig(device := SimDevice())
    with device.stalled():
        futures = [rig.shard.store(tokens_of(name, 1), rig.compute(tokens_of(name, 1))) for name in range(5)]
    assert [future.result(WAIT_S).failure for future in futures] == [None] * 3 + ["no_room"] * 2
    assert rig.count("dropped_tokens.no_room") == 2 * CHUNK


def test_a_tier_that_hangs_from_the_start_holds_up_neither_start_nor_close(cpu, tmp_path, hang):
    hang("prepare")
    with Rig(cpu, disk_path=tmp_path, timeout="100ms") as rig:
        assert rig.store(PROMPT).tokens == rig.restore(PROMPT).tokens == len(PROMPT)
        assert (rig.count("tier_healthy.disk"), rig.count("unwritten_records.disk")) == (0, 4)
