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

from kvhal.sidecar.link import RemoteMover
from tests.engine.rig import RECORD_BYTES, WAIT_S, eventually, records_in, tokens_of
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
def test_a_stopped_sidecar_costs_a_time_out_and_is_used_again_when_it_resumes(sidecar, open_rig, cpu, mode):
    rig = open_rig(cpu, server=sidecar.socket, transfer_mode=mode, timeout="1s")
    eventually(lambda: rig.store(PROMPT).failure is None)
    with sidecar.stopped():
        assert rig.restore(PROMPT).failure == "timeout"
        assert rig.shard.lookup(PROMPT) == 0
        assert rig.store(tokens_of(2, 1)).failure == "tier_error"
        assert rig.count("tier_healthy.sidecar") == 0
    eventually(lambda: rig.shard.lookup(PROMPT) == rig.restore(PROMPT).tokens == len(PROMPT))
    eventually(lambda: sidecar.figure("pool_leased_bytes") == 0)


@pytest.fixture
def stop_before_copy(sidecar, monkeypatch):
    """Stops the sidecar just before it is asked to copy. Closing the stack resumes it."""
    copy, stopped = RemoteMover.copy, threading.Event()
    with contextlib.ExitStack() as stack:

        def stop_then_copy(*arguments):
            monkeypatch.setattr(RemoteMover, "copy", copy)
            stack.enter_context(sidecar.stopped())
            stopped.set()
            return copy(*arguments)

        yield lambda: monkeypatch.setattr(RemoteMover, "copy", stop_then_copy), stopped, stack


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
    stack.close()
    eventually(lambda: rig.shard.lookup(tokens_of(2, 1)) and sidecar.figure("pool_leased_bytes") == 0)
    assert rig.shard.lookup(PROMPT) == 0


@modes
def test_a_dead_engines_leases_and_mappings_are_freed(sidecar, open_rig, cpu, mode):
    command = [sys.executable, "-m", "tests.sidecar.engine_process", str(sidecar.socket), mode]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as engine:
        try:
            eventually(lambda: sidecar.figure("pool_leased_bytes") == 8 * RECORD_BYTES)
            held = memory_files(sidecar.process.pid)
        finally:
            engine.kill()
    eventually(lambda: sidecar.figure("pool_leased_bytes") == 0 and not sidecar.status()["engines"])
    if mode == "server":
        eventually(lambda: memory_files(sidecar.process.pid) == held - 1)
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
