"""Engines that share a sidecar, in both transfer modes."""

import dataclasses
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from kvhal import Cache, Group, SetupError
from kvhal.config import load_settings
from kvhal.engine.transfer import Transfer
from kvhal.hal import Capability, Copier, DeviceError, Direction, Feature, State
from kvhal.tiers.disk import DiskTier
from kvhal_backends.sim import SimDevice
from tests.engine.rig import CHUNK, RECORD_BYTES, WAIT_S, Layers, eventually, records_in, tokens_of

PROMPT = tokens_of(1, 4)
MODES = ("worker", "server")
GROUPS = (Layers(), Layers(count=3, block_tokens=8, token_bytes=80, window_tokens=20))


@pytest.fixture(params=["cpu-worker", "cpu-server", "sim-worker"])
def join(request, open_rig, folder, cpu):
    platform, mode = request.param.split("-")

    def connect(*groups, **options):
        device = cpu if platform == "cpu" else SimDevice(seed=1)
        return open_rig(device, *groups, server=folder / "socket", transfer_mode=mode, **options)

    return connect


def idle(sidecar):
    eventually(lambda: sidecar.state.store.pool.pinned_bytes == 0)


def test_one_engine_hits_what_another_stored_and_outlives_it(open_sidecar, join):
    sidecar = open_sidecar()
    with join(*GROUPS) as first:
        assert first.store(PROMPT).tokens == len(PROMPT)
    second = join(*GROUPS)
    assert second.shard.lookup(PROMPT) == len(PROMPT)
    assert second.restore(PROMPT).tokens_by_tier == {"memory": len(PROMPT)}
    assert second.store(PROMPT).tokens == 0
    assert join(*GROUPS, model="another").shard.lookup(PROMPT) == 0
    idle(sidecar)


def test_replicated_ranks_keep_one_copy(open_sidecar, join):
    sidecar, ranks = open_sidecar(), [join(shard="all") for _ in range(4)]
    futures = [rank.shard.store(PROMPT, rank.compute(PROMPT)) for rank in ranks]
    assert [future.result().failure for future in futures] == [None] * 4
    assert sidecar.state.store.pool.used_bytes == 4 * RECORD_BYTES
    assert [rank.restore(PROMPT).tokens for rank in ranks] == [len(PROMPT)] * 4


def test_a_prompt_ten_times_the_pool_streams_through_it(open_sidecar, join, folder):
    sidecar, prompt = open_sidecar(memory_size=f"{3 * RECORD_BYTES}B", disk_path=folder), tokens_of(2, 30)
    rig = join()
    assert rig.store(prompt).tokens == len(prompt)
    rig.store(PROMPT)
    assert rig.cache.flush()
    assert len(records_in(folder)) == 34
    assert rig.restore(prompt).tokens_by_tier == {"disk": len(prompt)}
    idle(sidecar)


def test_a_corrupt_record_ends_the_restore_there(open_sidecar, join, folder):
    open_sidecar(memory_size=f"{RECORD_BYTES}B", disk_path=folder)
    rig = join()
    rig.store(PROMPT)
    assert rig.cache.flush()
    record = rig.record_of(folder, PROMPT, 2)
    record.write_bytes(record.read_bytes()[::-1])
    result = rig.restore(PROMPT)
    assert (result.tokens, result.failure) == (2 * CHUNK, "corrupt")


def test_memory_still_hits_while_the_sidecars_disk_hangs(open_sidecar, join, folder, monkeypatch):
    open_sidecar(disk_path=folder)
    rig, answer = join(timeout="2s"), threading.Event()
    rig.store(PROMPT)
    monkeypatch.setattr(DiskTier, "contains", lambda tier, keys: answer.wait() and [False] * len(keys))
    try:
        assert rig.shard.lookup(tokens_of(1, 6)) == len(PROMPT)
        assert rig.restore(PROMPT).tokens == len(PROMPT)
    finally:
        answer.set()


def test_a_hit_in_memory_is_not_lost_to_a_dead_tier_however_long_the_time_outs(
    open_sidecar, join, folder, monkeypatch, python_reads
):
    sidecar, over = open_sidecar(disk_path=folder, timeout="3600s"), threading.Event()
    rig, short = join(timeout="3600s"), tokens_of(1, 2)
    rig.store(short)
    for name in ("contains", "read", "write_many", "touch"):
        monkeypatch.setattr(DiskTier, name, lambda *_: over.wait() and 1 / 0)
    try:
        assert rig.shard.lookup(PROMPT) == len(short)  # One question names two keys in memory and two not.
        assert rig.restore(PROMPT).tokens_by_tier == {"memory": len(short)}
        assert (sidecar.state.store.figures()["tier_healthy.disk"], rig.count("tier_healthy.sidecar")) == (
            0,
            1,
        )
    finally:
        over.set()


def test_a_busy_tier_is_not_given_up_on_by_an_impatient_engine(
    open_sidecar, open_rig, cpu, folder, monkeypatch, python_reads
):
    """Each step outlasts the engine's `timeout` and its margin, and the tier answers its probes meanwhile."""

    def slowed(method, seconds):
        def call(*given):
            if threading.current_thread().name != "kvhal-disk-probe":
                time.sleep(seconds)
            return method(*given)

        return call

    sidecar = open_sidecar(memory_size=f"{2 * RECORD_BYTES}B", disk_path=folder, timeout="60s")
    rigs = [open_rig(cpu, server=folder / "socket", transfer_mode=mode, timeout="400ms") for mode in MODES]
    for name, seconds in (("contains", 2), ("read", 1), ("write_many", 0.5)):
        monkeypatch.setattr(DiskTier, name, slowed(getattr(DiskTier, name), seconds))
    for name, rig in enumerate(rigs):
        assert rig.store(prompt := tokens_of(name, 4)).tokens == len(prompt)
        assert sidecar.state.store.flush()
        sidecar.state.store.clear_memory(lambda _: True)
        assert rig.shard.lookup(prompt) == len(prompt)
        assert rig.restore(prompt).tokens_by_tier == {"disk": len(prompt)}
        assert rig.count("tier_errors.sidecar") == 0


def test_a_store_does_not_wait_for_a_tier_whose_last_write_failed(open_sidecar, join, folder, monkeypatch):
    """A client of a dead store fails each write only at its time-out. Here the second never ends."""
    open_sidecar(memory_size=f"{16 * RECORD_BYTES}B", disk_path=folder, timeout="600s")
    rig, first, over = join(timeout="600s"), iter([True]), threading.Event()

    def fail(*_):
        next(first, None) or over.wait()
        raise TimeoutError

    monkeypatch.setattr(DiskTier, "write_many", fail)
    try:
        assert rig.store(tokens_of(1, 12)).tokens == 12 * CHUNK
    finally:
        over.set()


def test_a_sidecar_that_is_closing_gives_away_no_slot_that_a_restore_is_reading(
    open_sidecar, open_rig, cpu, folder, monkeypatch
):
    sidecar = open_sidecar(memory_size=f"{RECORD_BYTES}B", disk_path=folder)
    pool, first, second = sidecar.state.store.pool, tokens_of(1, 1), tokens_of(2, 1)
    reader, rival = (open_rig(cpu, server=folder / "socket") for _ in range(2))
    for prompt in (second, first):
        assert reader.store(prompt).tokens == CHUNK
        assert reader.cache.flush()
    launch, allocate, waiting = Transfer._launch, pool.allocate, threading.Event()

    def close_before_the_copy(*arguments):
        """The rival waits for the pool's one slot, to read its own record into it."""
        monkeypatch.setattr(Transfer, "_launch", launch)
        monkeypatch.setattr(
            pool, "allocate", lambda *given, **more: waiting.set() or allocate(*given, **more)
        )
        future = rival.shard.restore(second, rival.allocate(second))
        assert waiting.wait(WAIT_S)
        with (
            sidecar._resources.pop_all()
        ):  # The tiers stay open, as they do while their last writes are made.
            sidecar.close()
            assert future.result(WAIT_S).tokens == 0
        launch(*arguments)

    monkeypatch.setattr(Transfer, "_launch", close_before_the_copy)
    reader.wipe()
    result = reader.shard.restore(first, tables := reader.allocate(first)).result(WAIT_S)
    assert (result.tokens, result.failure) == (0, "tier_error"), "its lease cannot be proven"
    assert reader.holds([(first, tables, dataclasses.replace(result, tokens=CHUNK))])


def test_a_flush_does_not_wait_for_what_others_store_later(open_sidecar, join, folder):
    (tier,), rig = open_sidecar(disk_path=folder).state.store.tiers, join()
    enough = threading.Event()

    def stay_busy():
        if not enough.wait(0.01):
            tier.writer.submit(stay_busy)

    tier.writer.submit(stay_busy)
    rig.store(PROMPT)
    with ThreadPoolExecutor() as thread:
        try:
            assert thread.submit(rig.cache.flush).result(WAIT_S)
        finally:
            enough.set()
    assert len(records_in(folder)) == 4


def test_an_engine_that_gets_no_descriptor_for_the_pool_tries_again(open_sidecar, open_rig, cpu, folder):
    """The kernel drops it for a process at its limit of open files."""
    open_sidecar()
    with mock.patch("socket.recv_fds", lambda link, size, _: (link.recv(size), [], socket.MSG_CTRUNC, None)):
        rig = open_rig(cpu, server=folder / "socket")
        assert rig.store(PROMPT).failure == "tier_error"
    eventually(lambda: rig.store(PROMPT).failure is None)


def test_the_sidecar_may_start_after_the_engine(open_sidecar, join):
    rig = join()
    assert (rig.store(PROMPT).failure, rig.shard.lookup(PROMPT)) == ("tier_error", 0)
    assert rig.restore(PROMPT).tokens == rig.count("tier_healthy.sidecar") == 0
    open_sidecar()
    eventually(lambda: rig.store(PROMPT).failure is None)
    assert rig.restore(PROMPT).tokens == len(PROMPT)


def test_a_later_sidecar_that_cannot_open_the_kv_is_not_called_healthy(
    open_sidecar, open_rig, cpu, folder, caplog
):
    rig = open_rig(cpu, server=folder / "socket", transfer_mode="server")
    with mock.patch("kvhal.engine.delegate.Opener.open", side_effect=ValueError("another namespace")):
        open_sidecar()
        eventually(lambda: "cannot open the KV memory (another namespace)" in caplog.text)
        assert (rig.store(PROMPT).failure, rig.count("tier_healthy.sidecar")) == ("tier_error", 0)
    eventually(lambda: rig.count("tier_healthy.sidecar"))
    assert rig.store(PROMPT).tokens == len(PROMPT)


def test_memory_that_cannot_be_exported_is_refused_with_the_remedy(open_rig, cpu, folder):
    with (
        mock.patch("kvhal.engine.exports.make_exportable"),
        mock.patch.object(cpu, "export_memory", side_effect=DeviceError("not one allocation")),
        pytest.raises(SetupError, match="expandable segments, or set transfer_mode to worker"),
    ):
        open_rig(cpu, server=folder / "socket", transfer_mode="server")


def test_a_pool_too_small_for_one_record_is_refused(open_sidecar, join):
    open_sidecar(memory_size="4KiB")
    with pytest.raises(SetupError, match=r"the sidecar's pool has 4 KiB; raise memory_size"):
        join()


def test_server_mode_on_a_device_without_ipc_is_refused_with_the_remedy(folder):
    with pytest.raises(SetupError, match=r"no memory_ipc.*set transfer_mode to worker"):
        Cache(SimDevice(), server=folder / "socket", transfer_mode="server")


def test_server_mode_without_a_sidecar_is_refused():
    with pytest.raises(SetupError, match="set server to its socket"):
        load_settings({"transfer_mode": "server"})


@pytest.mark.parametrize(
    ("variables", "mode"),
    [
        ({"LMCACHE_MP_TRANSFER_MODE": "lmcache_driven"}, "server"),
        ({"LMCACHE_MP_TRANSFER_MODE": "ENGINE_DRIVEN"}, "worker"),
        ({"LMCACHE_MP_TRANSFER_MODE": "auto"}, "auto"),
        ({"LMCACHE_MUSA_HANDLE_TRANSFER": "1"}, "server"),
        ({"LMCACHE_MUSA_HANDLE_TRANSFER": "1", "LMCACHE_MP_TRANSFER_MODE": "engine_driven"}, "worker"),
        ({"LMCACHE_MP_TRANSFER_MODE": "lmcache_driven", "KVHAL_TRANSFER_MODE": "worker"}, "worker"),
    ],
)
def test_lmcaches_variables_choose_the_mode(monkeypatch, variables, mode):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert load_settings({"server": "/run/kvhal/socket"}).transfer_mode == mode


def test_in_server_mode_restores_have_high_priority_and_stores_do_not(
    open_sidecar, open_rig, folder, cpu, monkeypatch
):
    open_sidecar()
    rig, copy, seen = open_rig(cpu, server=folder / "socket", transfer_mode="server"), Copier.copy, set()

    def note(copier, plan, stream):
        seen.add((plan.direction, stream.takes_every_core))
        return copy(copier, plan, stream)

    rig.store(tokens_of(0, 1))  # The sidecar's kernels test themselves first.
    monkeypatch.setattr(Copier, "copy", note)
    prompt = tokens_of(1, 2)
    assert rig.store(prompt).tokens == rig.restore(prompt).tokens == len(prompt)
    assert seen == {(Direction.TO_HOST, False), (Direction.TO_DEVICE, True)}


def test_a_shard_still_works_after_server_mode_has_moved_its_tensors(open_sidecar, open_rig, cpu, folder):
    open_sidecar()
    rig = open_rig(cpu)
    rig.store(PROMPT)
    address, group = rig.memory.data_ptr(), Group([rig.memory[:4096].view(8, 4, -1)], 4)
    with Cache(cpu, server=folder / "socket", transfer_mode="server") as other:
        other.attach(group, model="another")
        assert rig.memory.data_ptr() != address
        assert rig.restore(PROMPT).tokens == rig.store(tokens_of(2, 4)).tokens == len(PROMPT)
        assert rig.restore(tokens_of(2, 4)).tokens == len(PROMPT)


def test_server_mode_does_not_move_tensors_under_another_caches_copy(open_rig, cpu, folder, late_copy):
    rig = open_rig(cpu)
    group, (held, go) = Group([rig.memory[:4096].view(8, 4, -1)], 4), late_copy()
    storing = rig.shard.store(PROMPT, rig.compute(PROMPT))
    assert held.wait(WAIT_S)
    with Cache(cpu, server=folder / "socket", transfer_mode="server") as other:
        with pytest.raises(SetupError, match="another cache is copying them"):
            other.attach(group, model="another")
        go.set()
        assert storing.result(WAIT_S).tokens == len(PROMPT)
        other.attach(group, model="another")
    assert rig.restore(PROMPT).tokens == len(PROMPT)


def test_server_mode_needs_no_events_between_processes(open_sidecar, open_rig, cpu, folder, monkeypatch):
    capability, absent = cpu.capability, Capability(State.ABSENT, "an old driver")
    monkeypatch.setattr(
        cpu, "capability", lambda one: absent if one is Feature.EVENT_IPC else capability(one)
    )
    open_sidecar()
    rig = open_rig(cpu, server=folder / "socket", transfer_mode="server")
    assert rig.store(PROMPT).tokens == rig.restore(PROMPT).tokens == len(PROMPT)
