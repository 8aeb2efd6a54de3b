"""Reads that native code carries out. Opening a FIFO hangs, as a file on a dead file server does."""

import contextlib
import itertools
import os
import stat
import threading
import time

import pytest

from kvhal import native
from kvhal.store import reading
from kvhal.store.interface import Batch
from kvhal.store.leases import Client
from kvhal.tiers import health, read_queue
from kvhal.tiers.disk import DiskTier
from tests.engine.rig import CHUNK, RECORD_BYTES, Rig, eventually, records_in, tokens_of

PROMPT = tokens_of(1, 24)


@pytest.fixture
def files(cpu, tmp_path):
    """Those of the prompt's records, in order."""
    with Rig(cpu, disk_path=tmp_path) as rig:
        rig.store(PROMPT)
    return [rig.record_of(tmp_path, PROMPT, chunk) for chunk in range(24)]


@pytest.fixture
def python_read_keys(monkeypatch):
    keys, read = [], DiskTier.read
    monkeypatch.setattr(
        DiskTier, "read", lambda tier, key, into: keys.append(key.hex()) or read(tier, key, into)
    )
    return keys


@contextlib.contextmanager
def hanging(files):
    contents = {file: file.read_bytes() for file in files}
    for file in files:
        file.unlink()
        os.mkfifo(file)
    try:
        yield
    finally:
        for file, content in contents.items():
            assert stat.S_ISFIFO(file.stat().st_mode)
            writer = os.open(file, os.O_RDWR)
            file.unlink()
            file.write_bytes(content)
            os.close(writer)


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("slots", [1, 3, 128])
def test_a_hit_needs_no_read_in_python(cpu, open_rig, tmp_path, files, python_read_keys, slots, direct):
    rig = open_rig(cpu, disk_path=tmp_path, disk_direct=direct, memory_size=f"{slots * RECORD_BYTES}B")
    assert rig.restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}
    assert (python_read_keys, rig.count("read_bytes.disk")) == ([], 24 * RECORD_BYTES)
    rig.assert_idle()


@pytest.mark.parametrize("position", [0, 9, 13, 16, 31, 32, 40, 87, 4095, 4096, RECORD_BYTES - 1])
def test_a_flipped_bit_anywhere_is_caught(cpu, open_rig, tmp_path, files, python_read_keys, position):
    damaged = bytearray(files[5].read_bytes())
    damaged[position] ^= 1
    files[5].write_bytes(damaged)
    result = open_rig(cpu, disk_path=tmp_path).restore(PROMPT)
    assert (result.tokens, result.failure, python_read_keys) == (5 * CHUNK, "corrupt", [files[5].stem])


def test_the_record_of_another_key_is_caught(cpu, open_rig, tmp_path, files):
    files[5].write_bytes(files[6].read_bytes())
    result = open_rig(cpu, disk_path=tmp_path).restore(PROMPT)
    assert (result.tokens, result.failure) == (5 * CHUNK, "corrupt")


def test_one_hung_read_keeps_one_slot_and_the_tier_goes_on(cpu, open_rig, tmp_path, files, quick_retries):
    with Rig(cpu, disk_path=tmp_path) as writer:
        writer.store(other := tokens_of(2, 8))
    rig = open_rig(cpu, disk_path=tmp_path, timeout="400ms")
    with hanging(files[5:6]):
        result = rig.restore(PROMPT)
        assert (result.tokens, result.failure) == (5 * CHUNK, "timeout")
        eventually(lambda: rig.count("pool_leased_bytes") == RECORD_BYTES and rig.count("tier_healthy.disk"))
        assert rig.restore(other).tokens_by_tier == {"disk": len(other)}
    rig.assert_idle()
    assert rig.restore(PROMPT).tokens == len(PROMPT)


def test_a_tier_whose_threads_all_hang_is_out_of_use_and_frees_the_slots_that_waited(
    cpu, open_rig, tmp_path, files, quick_retries, monkeypatch
):
    monkeypatch.setattr(native, "io_threads", lambda: 4)
    rig = open_rig(cpu, disk_path=tmp_path, timeout="400ms")
    with hanging(files):
        assert rig.restore(PROMPT).failure == "timeout"
        eventually(lambda: rig.count("pool_leased_bytes") == 4 * RECORD_BYTES)
        time.sleep(10 * health.RETRY_S)
        assert (rig.count("tier_healthy.disk"), rig.shard.lookup(PROMPT)) == (0, 0)
    eventually(lambda: rig.count("tier_healthy.disk"))
    assert rig.restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}


def test_the_remote_serves_a_restore_when_the_disk_dies_under_native_reads(
    cpu, open_rig, remote, tmp_path, files, monkeypatch
):
    """`timeout` is an hour, so it is the silent probe that ends the wait."""
    with Rig(cpu, remote_url=remote.url) as writer:
        writer.store(PROMPT)
    rig, over = open_rig(cpu, disk_path=tmp_path, remote_url=remote.url, timeout="1h"), threading.Event()
    monkeypatch.setattr(DiskTier, "contains", lambda _, keys: over.wait() and [False] * len(keys))
    with hanging(files):
        try:
            assert rig.restore(PROMPT).tokens_by_tier == {"remote": len(PROMPT)}
        finally:
            over.set()
    rig.assert_idle()


def test_a_hold_ends_though_another_client_takes_the_room_around_it(cpu, open_rig, tmp_path, files):
    rig = open_rig(cpu, disk_path=tmp_path, memory_size=f"{52 * RECORD_BYTES}B")
    store = rig.cache.executor.store

    def hold(prompt):
        hashes = rig.shard._hashes(prompt)
        records = [(0, chunk) for chunk in range(len(hashes))]
        return store.read(Batch(rig.shard.spaces, hashes, records, held_together=True), Client())

    rig.store(other := tokens_of(2, 14))
    rig.assert_idle()
    leases, held = hold(PROMPT), []
    while store.pool.pinned_bytes < 24 * RECORD_BYTES:
        held.append(next(leases))
        held[-1].read_ahead()
    others = list(hold(other))
    held += itertools.islice(leases, 10_000)
    assert [index for lease in held for index in lease.indexes] == list(range(24))
    assert all(lease.release() for lease in held + others)


def test_close_leaves_the_pool_to_a_read_that_hangs(cpu, tmp_path, files):
    with hanging(files[:1]), Rig(cpu, disk_path=tmp_path, timeout="200ms") as rig:
        assert rig.restore(PROMPT).failure == "timeout"
        rig.cache.close()
        assert not rig.cache.executor.host.closed


def test_a_reader_that_pauses_gives_back_the_room_that_it_borrowed(
    cpu, open_rig, tmp_path, files, monkeypatch
):
    monkeypatch.setattr(reading, "_IDLE_S", 3600)
    rig = open_rig(cpu, disk_path=tmp_path, memory_size=f"{16 * RECORD_BYTES}B")
    batch = Batch(rig.shard.spaces, rig.shard._hashes(PROMPT), [(0, chunk) for chunk in range(24)])
    leases, held = rig.cache.executor.store.read(batch), []
    while sum(len(lease.indexes) for lease in held) < 8:
        held.append(next(leases))
    assert (next(leases).indexes, rig.count("pool_leased_bytes")) == ([], 15 * RECORD_BYTES)
    monkeypatch.setattr(reading, "_IDLE_S", 0)
    eventually(lambda: rig.count("pool_leased_bytes") == 8 * RECORD_BYTES)
    indexes = [index for lease in held if lease.release() for index in lease.indexes]
    for lease in leases:
        assert set(lease.tiers) <= {"disk"}
        indexes += lease.indexes
        lease.release()
    assert indexes == list(range(24))


def test_without_native_code_the_same_files_are_written_and_read(
    cpu, tmp_path, files, monkeypatch, python_read_keys
):
    monkeypatch.setattr(native, "load_optional", lambda *_: None)
    monkeypatch.setattr(read_queue, "library", lambda: None)
    with Rig(cpu, disk_path=tmp_path / "python") as rig:
        rig.store(PROMPT)
    assert [file.read_bytes() for file in records_in(tmp_path / "python")] == [
        file.read_bytes() for file in sorted(files)
    ]
    with Rig(cpu, disk_path=tmp_path) as rig:
        assert rig.restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}
    assert len(python_read_keys) == 24
