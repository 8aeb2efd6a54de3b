"""Memory changes hands only when its holder has let go, and no holder keeps the others out."""

import contextlib
import socket
from concurrent.futures import wait
from unittest import mock

import pytest

from kvhal.sidecar import wire
from kvhal_backends.sim import SimDevice
from tests.engine.rig import CHUNK, RECORD_BYTES, WAIT_S, eventually, tokens_of

PROMPT = tokens_of(1, 4)


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    """So that no timer can pass for a lease."""
    monkeypatch.setattr(wire, "DEAD_WRITER_S", 0)


@pytest.fixture(params=[None, 0.05], ids=["plain", "default-time-out"])
def default_time_out(request):
    """A program may give every new socket a time-out."""
    socket.setdefaulttimeout(request.param)
    yield
    socket.setdefaulttimeout(None)


def cut(sidecar):
    for connection in list(sidecar._connections):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("direction", ["store", "restore"])
def test_a_cut_connection_gives_away_no_slot_that_a_late_copy_uses(
    open_sidecar, open_rig, cpu, folder, default_time_out, direction
):
    sidecar, device = open_sidecar(memory_size=f"{16 * RECORD_BYTES}B"), SimDevice(seed=1)
    pool, late = sidecar.state.store.pool, open_rig(device, server=folder / "socket")
    late.store(PROMPT if direction == "restore" else tokens_of(9, 1))
    late.wipe()
    tables, prompts = late.compute(PROMPT) if direction == "store" else late.allocate(PROMPT), []
    with device.stalled():
        future = getattr(late.shard, direction)(PROMPT, tables)
        eventually(lambda: pool.pinned_bytes == 4 * RECORD_BYTES)
        cut(sidecar)
        assert not wait([future], 0.3).done
        other = open_rig(cpu, server=folder / "socket")
        for name in range(2, 8):
            prompts.append(tokens_of(name, 4))
            assert other.store(prompts[-1]).tokens == len(PROMPT)
        assert pool.pinned_bytes == 4 * RECORD_BYTES
    result = future.result(WAIT_S)
    assert (result.tokens, result.failure) == (0, "tier_error")
    assert [other.restore(prompt).tokens for prompt in prompts[-3:]] == [len(PROMPT)] * 3
    eventually(lambda: pool.pinned_bytes == 0)
    assert other.restore(PROMPT).tokens == (len(PROMPT) if direction == "restore" else 0)


def test_in_server_mode_a_cut_restore_keeps_its_blocks_until_the_sidecar_has_written(
    open_sidecar, open_rig, cpu, folder, late_copy, default_time_out
):
    sidecar, rig = open_sidecar(), open_rig(cpu, server=folder / "socket", transfer_mode="server")
    rig.store(PROMPT)
    held, go = late_copy()
    future = rig.shard.restore(PROMPT, rig.allocate(PROMPT))
    assert held.wait(WAIT_S)
    cut(sidecar)
    assert not wait([future], 1).done
    go.set()
    assert future.result(WAIT_S).failure == "tier_error"
    assert sidecar.state.store.pool.pinned_bytes == 0, "the sidecar's copy has ended"
    eventually(lambda: rig.restore(PROMPT).tokens == len(PROMPT))


def test_in_server_mode_a_cut_store_publishes_nothing_from_reused_blocks(
    open_sidecar, open_rig, cpu, folder, late_copy
):
    sidecar, rig = open_sidecar(), open_rig(cpu, server=folder / "socket", transfer_mode="server")
    held, go = late_copy()
    future = rig.shard.store(PROMPT, rig.compute(PROMPT))
    assert held.wait(WAIT_S)
    cut(sidecar)
    assert future.result(WAIT_S).failure == "tier_error"
    rig.wipe()
    rig.download()
    go.set()
    eventually(lambda: sidecar.state.store.pool.pinned_bytes == 0)
    assert sidecar.state.store.pool.used_bytes == 0
    eventually(lambda: rig.store(PROMPT).tokens == len(PROMPT))
    assert rig.restore(PROMPT).tokens == len(PROMPT)


def test_a_sidecar_that_cannot_start_threads_takes_no_lease_back(
    open_sidecar, open_rig, cpu, folder, monkeypatch
):
    """The restore needs records from memory and from disk, whose further readers cannot start."""
    sidecar = open_sidecar(memory_size=f"{16 * RECORD_BYTES}B", disk_path=folder)
    device, prompt = SimDevice(seed=2), tokens_of(1, 8)
    late, other = (open_rig(one, server=folder / "socket") for one in (device, cpu))
    late.store(prompt)
    assert late.cache.flush()
    sidecar.state.store.clear_memory(lambda _: True)
    assert late.restore(PROMPT).tokens == other.store(tokens_of(2, 4)).tokens == len(PROMPT)
    late.wipe()
    with device.stalled(), monkeypatch.context() as patch:
        patch.setattr("threading.Thread.start", mock.Mock(side_effect=RuntimeError))
        future = late.shard.restore(prompt, tables := late.allocate(prompt))
        eventually(lambda: sidecar.state.store.pool.pinned_bytes >= 4 * RECORD_BYTES)
        for name in range(3, 9):
            assert other.store(tokens_of(name, 4)).tokens == len(PROMPT)
    result = future.result(WAIT_S)
    assert result.tokens == len(prompt)
    assert late.holds([(prompt, tables, result)])


@pytest.mark.parametrize("direction", ["store", "restore"])
def test_several_stopped_engines_leave_room_for_another(open_sidecar, open_rig, cpu, folder, direction):
    """Each would move as many records as the pool holds."""
    sidecar = open_sidecar(memory_size=f"{32 * RECORD_BYTES}B", disk_path=folder, timeout="3600s")
    pool, futures = sidecar.state.store.pool, []
    other, *stopped = (
        open_rig(device, server=folder / "socket", timeout="3600s")
        for device in (cpu, *(SimDevice(seed=seed) for seed in range(3)))
    )
    for name in (0, 1, 2, 3) if direction == "restore" else (0,):
        other.store(tokens_of(name, 32))
    assert other.cache.flush()
    with contextlib.ExitStack() as stack:
        for name, rig in enumerate(stopped, 1):
            prompt, before = tokens_of(name, 32), pool.pinned_bytes
            tables = rig.compute(prompt) if direction == "store" else rig.allocate(prompt)
            stack.enter_context(rig.device.stalled())
            futures.append((prompt, tables, getattr(rig.shard, direction)(prompt, tables)))
            eventually(lambda before=before: pool.pinned_bytes > before)
        assert other.restore(tokens_of(0, 32)).tokens == 32 * CHUNK
        assert other.store(tokens_of(4, 8)).tokens == other.restore(tokens_of(4, 8)).tokens == 8 * CHUNK
    for rig, (prompt, tables, future) in zip(stopped, futures, strict=True):
        assert (result := future.result(WAIT_S)).tokens == len(prompt)
        assert rig.holds([(prompt, tables, result)])
