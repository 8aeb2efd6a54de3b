"""A real sidecar process, and real engines, that are killed and stopped."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import wait
from pathlib import Path

import pytest

from kvhal.sidecar import protocol as p
from kvhal.sidecar.connection import Connection
from kvhal.store.interface import MOST_RECORDS, Batch, StoreError
from tests.engine.rig import CHUNK, RECORD_BYTES, WAIT_S, eventually, records_in, tokens_of
from tests.sidecar.sidecar import SidecarProcess

PROMPT = tokens_of(1, 4)
modes = pytest.mark.parametrize("mode", ["worker", "server"])


@pytest.fixture
def sidecar(folder):
    with SidecarProcess(folder, "--memory-size", "1MiB", "--disk-path", folder) as process:
        yield process


def memory_files(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:kvhal-")


@modes
def test_the_engine_serves_through_a_restart_and_hits_again(sidecar, open_rig, cpu, mode):
    rig = open_rig(cpu, server=sidecar.socket, transfer_mode=mode)
    rig.store(PROMPT)
    assert rig.cache.flush()
    sidecar.kill()
    assert rig.shard.lookup(PROMPT) == 0
    assert rig.restore(PROMPT).failure == rig.store(tokens_of(2, 1)).failure == "tier_error"
    sidecar.start()
    eventually(lambda: rig.restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)})
    assert rig.shard.lookup(PROMPT) == len(PROMPT)


@modes
def test_a_stopped_sidecar_costs_one_short_wait_and_is_used_again_when_it_resumes(
    sidecar, open_rig, cpu, mode
):
    """No call waits out this `timeout`, and those after the first fail without waiting."""
    rig = open_rig(cpu, server=sidecar.socket, transfer_mode=mode, timeout="3600s")
    eventually(lambda: rig.store(PROMPT).failure is None)
    store = rig.cache.executor.store

    def read_more_than_a_socket_buffers():
        with pytest.raises(StoreError, match="timeout"):
            next(store.read(Batch(rig.shard.spaces, [bytes(32)] * MOST_RECORDS, [])))
        return True

    for first_call in (
        lambda: rig.restore(PROMPT).failure == "timeout",
        lambda: rig.store(tokens_of(2, 1)).failure == "timeout",
        lambda: rig.shard.lookup(PROMPT) == 0,
        lambda: not rig.cache.flush(),
        lambda: open_rig(cpu, cache=rig.cache, model="another"),
        read_more_than_a_socket_buffers,
    ):
        with sidecar.stopped():
            assert first_call()
            eventually(lambda: not store.readable)
            assert rig.shard.lookup(PROMPT) == rig.count("tier_healthy.sidecar") == 0
            assert rig.restore(PROMPT).failure == rig.store(tokens_of(2, 1)).failure == "tier_error"
        eventually(lambda: rig.shard.lookup(PROMPT) == rig.restore(PROMPT).tokens == len(PROMPT))
        eventually(lambda: sidecar.figure("pool_leased_bytes") == 0 and rig.count("tier_healthy.sidecar"))


def test_an_engine_starts_and_closes_beside_a_stopped_sidecar(sidecar, open_rig, cpu):
    with sidecar.stopped():
        rig = open_rig(cpu, server=sidecar.socket, timeout="3600s")
        assert rig.store(PROMPT).failure == "tier_error"
    eventually(lambda: rig.store(PROMPT).failure is None)
    with sidecar.stopped():
        storing = rig.shard.store(tokens_of(2, 1), rig.compute(tokens_of(2, 1)))
        rig.cache.close()
        assert storing.result(0).failure == "timeout"


@pytest.fixture
def stop_before_copy(sidecar, monkeypatch):
    """Stops the sidecar just before it is asked to copy. Closing the stack resumes it."""
    send, stopped = Connection.send, threading.Event()
    with contextlib.ExitStack() as stack:

        def stop_then_send(connection, request):
            if isinstance(request, p.Run) and not stopped.is_set():
                stack.enter_context(sidecar.stopped())
                stopped.set()
            send(connection, request)

        yield lambda: monkeypatch.setattr(Connection, "send", stop_then_send), stopped, stack


@pytest.mark.parametrize("ending", ["resumed", "killed"])
def test_in_server_mode_a_load_ends_only_when_the_sidecar_cannot_write(
    sidecar, open_rig, cpu, stop_before_copy, ending
):
    arm, stopped, stack = stop_before_copy
    rig = open_rig(cpu, server=sidecar.socket, transfer_mode="server", timeout="500ms")
    eventually(lambda: rig.store(PROMPT).failure is None)
    arm()
    rig.wipe()
    future = rig.shard.restore(PROMPT, tables := rig.allocate(PROMPT))
    assert stopped.wait(WAIT_S)
    assert not wait([future], timeout=2).done
    ended_at = time.monotonic()
    if ending == "killed":
        sidecar.kill()
    stack.close()
    result = future.result(WAIT_S)
    if ending == "killed":  # An accelerator may go on copying for a moment after its process has died.
        assert time.monotonic() - ended_at >= 1
    assert result.tokens == 0 if ending == "killed" else result.tokens in (0, len(PROMPT))
    assert rig.holds([(PROMPT, tables, result)])


def test_in_server_mode_a_store_that_gave_up_is_never_published(sidecar, open_rig, cpu, stop_before_copy):
    arm, _, stack = stop_before_copy
    rig = open_rig(cpu, server=sidecar.socket, transfer_mode="server", timeout="500ms")
    eventually(lambda: rig.store(tokens_of(2, 1)).failure is None)
    arm()
    assert rig.store(PROMPT).failure == "timeout"
    rig.wipe()
    rig.download()
    stack.close()
    eventually(lambda: rig.shard.lookup(tokens_of(2, 1)) and sidecar.figure("pool_leased_bytes") == 0)
    assert rig.shard.lookup(PROMPT) == 0


@contextlib.contextmanager
def engine_process(socket, mode):
    command = [sys.executable, "-m", "tests.sidecar.engine_process", str(socket), mode]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as engine:
        try:
            assert engine.stdout.readline() == "stored\n"
            yield engine
        finally:
            engine.kill()


def tell(engine, line):
    print(line, file=engine.stdin, flush=True)


def test_an_engine_that_is_stopped_in_a_store_blocks_nobody_and_finishes_later(sidecar, open_rig, cpu):
    with engine_process(sidecar.socket, "worker") as engine:
        tell(engine, "transfer")
        eventually(lambda: sidecar.figure("pool_leased_bytes") == 8 * RECORD_BYTES)
        engine.send_signal(signal.SIGSTOP)
        rig, long = open_rig(cpu, server=sidecar.socket, timeout="3600s"), tokens_of(3, 30)
        assert rig.store(tokens_of(2, 2)).tokens == 2 * CHUNK, "records that the stopped engine is filling"
        for name in range(3, 9):  # More than the pool holds.
            assert rig.store(tokens_of(name, 30)).tokens == len(long)
        assert rig.cache.flush()
        assert rig.restore(long).tokens_by_tier == {"disk": len(long)}
        engine.send_signal(signal.SIGCONT)
        tell(engine, "resume")
        assert engine.stdout.readline() == "right\n"
    assert rig.restore(tokens_of(2, 4)).tokens == len(PROMPT)


def test_a_forked_child_neither_ends_its_parents_leases_nor_keeps_them(sidecar):
    with engine_process(sidecar.socket, "worker") as engine:
        tell(engine, "transfer")
        eventually(lambda: sidecar.figure("pool_leased_bytes") == 8 * RECORD_BYTES)
        tell(engine, "fork and close")
        assert engine.stdout.readline() == "forked\n"
        tell(engine, "resume")
        assert engine.stdout.readline() == "right\n"
        tell(engine, "transfer")
        eventually(lambda: sidecar.figure("pool_leased_bytes") == 8 * RECORD_BYTES)
        tell(engine, "fork")
        assert engine.stdout.readline() == "forked\n"
        engine.kill()
        eventually(lambda: sidecar.figure("pool_leased_bytes") == 0 and not sidecar.status()["engines"])
        tell(engine, "child?")
        assert engine.stdout.readline() == "alive\n"


def test_in_server_mode_a_dead_engines_store_is_dropped_and_its_memory_unmapped(
    open_sidecar, open_rig, cpu, folder, late_copy
):
    sidecar = open_sidecar()
    with engine_process(folder / "socket", "server") as engine:
        mapped, (held, go) = memory_files(os.getpid()), late_copy()
        tell(engine, "store")
        assert held.wait(WAIT_S)
    eventually(lambda: not sidecar.state.engines)
    assert sidecar.state.store.pool.pinned_bytes == 4 * RECORD_BYTES, "the sidecar's own copy is yet to come"
    go.set()
    eventually(lambda: sidecar.state.store.pool.pinned_bytes == 0 and memory_files(os.getpid()) < mapped)
    rig = open_rig(cpu, server=folder / "socket")
    assert (rig.shard.lookup(tokens_of(1, 4)), rig.shard.lookup(tokens_of(2, 4))) == (len(PROMPT), 0)
    assert rig.store(tokens_of(2, 4)).tokens == len(PROMPT)


def test_a_dead_engines_leases_are_freed(sidecar, open_rig, cpu):
    with engine_process(sidecar.socket, "worker") as engine:
        tell(engine, "transfer")
        eventually(lambda: sidecar.figure("pool_leased_bytes") == 8 * RECORD_BYTES)
    eventually(lambda: sidecar.figure("pool_leased_bytes") == 0 and not sidecar.status()["engines"])
    rig = open_rig(cpu, server=sidecar.socket)
    assert (rig.shard.lookup(tokens_of(1, 4)), rig.shard.lookup(tokens_of(2, 4))) == (len(PROMPT), 0)
    assert rig.store(tokens_of(2, 4)).tokens == len(PROMPT)


def test_an_engine_that_dies_in_its_warm_up_leaves_no_mapping(sidecar, open_rig, cpu):
    """It has shared its memory, and has made no transfer."""
    script = (
        "import sys, time; from kvhal.hal import open_device; from tests.engine.rig import Rig\n"
        "rig = Rig(open_device('cpu'), server=sys.argv[1], transfer_mode='server'); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script, sidecar.socket]) as engine:
        try:
            eventually(lambda: any(one["shares_memory"] for one in sidecar.status()["engines"]))
            held = memory_files(sidecar.process.pid)
        finally:
            engine.kill()
    eventually(lambda: memory_files(sidecar.process.pid) == held - 1 and not sidecar.status()["engines"])
    replacement = open_rig(cpu, server=sidecar.socket, transfer_mode="server")
    assert replacement.store(PROMPT).tokens == replacement.restore(PROMPT).tokens == len(PROMPT)


def test_a_dead_sidecars_pool_is_unmapped(sidecar, open_rig, cpu):
    def pools():
        return Path(f"/proc/{os.getpid()}/maps").read_text().count(f" {inode} ")

    pool = next(
        file
        for file in Path(f"/proc/{sidecar.process.pid}/fd").iterdir()
        if "kvhal-pool" in os.readlink(file)
    )
    inode, rig = pool.stat().st_ino, open_rig(cpu, server=sidecar.socket)
    rig.store(PROMPT)
    assert (rig.restore(PROMPT).tokens, pools()) == (len(PROMPT), 1)
    sidecar.kill()
    eventually(lambda: pools() == 0)


def test_on_sigterm_it_finishes_its_writes_and_removes_its_socket(sidecar, open_rig, cpu, folder):
    open_rig(cpu, server=sidecar.socket).store(tokens_of(1, 30))
    sidecar.process.send_signal(signal.SIGTERM)
    assert sidecar.process.wait(WAIT_S) == 0
    assert (len(records_in(folder)), sidecar.socket.exists()) == (30, False)


def test_worker_mode_needs_only_the_sockets_folder(sidecar, open_rig, cpu):
    """As between containers: other process, IPC, network and mount namespaces, and a /dev/shm of its own."""
    open_rig(cpu, server=sidecar.socket).store(PROMPT)
    script = (
        "import sys; from kvhal.hal import open_device; from tests.engine.rig import Rig, tokens_of\n"
        "rig = Rig(open_device('cpu'), server=sys.argv[1], transfer_mode=sys.argv[2])\n"
        "print(rig.restore(tokens_of(1, 4)).tokens_by_tier)"
    )

    def run(mode):
        shell = ["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "-", sys.executable, "-c", script]
        command = ["unshare", "-rinmpf", "--mount-proc", *shell, str(sidecar.socket), mode]
        return subprocess.run(command, capture_output=True, text=True)

    assert run("worker").stdout == f"{{'memory': {len(PROMPT)}}}\n"
    assert "in the same IPC and process namespaces, or set transfer_mode to worker" in run("server").stderr


@modes
def test_an_engine_recovers_when_the_sidecar_reads_an_abandoned_hello_late(sidecar, open_rig, cpu, mode):
    rig = open_rig(cpu, server=sidecar.socket, transfer_mode=mode)
    rig.store(PROMPT)
    client = rig.cache.executor.store
    Connection(str(sidecar.socket), WAIT_S, p.Hello(p.VERSION, client._hello.client, "abandoned")).close()
    eventually(lambda: [engine["name"] for engine in sidecar.status()["engines"]] == [client._engine])
    eventually(lambda: rig.restore(PROMPT).tokens_by_tier == {"memory": len(PROMPT)})
