import os
import shutil
import signal
import tempfile

import pytest

from kvhal.sidecar.server import STOP_S
from tests.engine.rig import WAIT_S, eventually, tokens_of
from tests.sidecar.sidecar import SidecarProcess

PROMPT = tokens_of(1, 4)
PRELUDE = """
import atexit, ctypes, sys, time
from kvhal.cli import serve
from kvhal.tiers.disk import DiskTier

def hang(*_):
    print("hanging", file=sys.stderr, flush=True)
    time.sleep(3600)

serve.STOP_S = {stop_s}
{fault}
"""
HANGS = {
    "write": "DiskTier.write_many = hang",
    "close": "DiskTier.close = hang",
    "exit": "atexit.register(hang)",  # As Mooncake's tier waits for its calls.
}


def hanging(folder, fault, stop_s):
    flags = ("--memory-size", "1MiB", "--disk-path", folder, "--timeout", "3600s")
    return SidecarProcess(folder, *flags, prelude=PRELUDE.format(fault=fault, stop_s=stop_s))


def test_a_signal_stops_the_sidecar_whichever_thread_gets_it():
    with tempfile.TemporaryDirectory() as folder, SidecarProcess(folder, "--memory-size", "2MiB") as sidecar:
        assert sidecar.get("/healthz") == "ok\n"
        threads = sorted(map(int, os.listdir(f"/proc/{sidecar.process.pid}/task")))
        threads.remove(sidecar.process.pid)
        os.kill(threads[0], signal.SIGTERM)  # Linux then prefers that thread.
        assert sidecar.process.wait(WAIT_S) == 0
        assert not sidecar.socket.exists()


@pytest.mark.parametrize("where", HANGS)
def test_it_ends_whatever_a_tier_does(folder, open_rig, cpu, where):
    with hanging(folder, HANGS[where], stop_s=3) as sidecar:
        assert open_rig(cpu, server=sidecar.socket).store(PROMPT).tokens == len(PROMPT)
        sidecar.process.terminate()
        assert sidecar.process.wait(WAIT_S) == 0
        assert "hanging" in sidecar.log()
        assert "records may be unwritten" in sidecar.log()


def test_it_ends_within_ten_seconds_even_if_native_code_holds_the_interpreter(folder):
    with hanging(folder, "DiskTier.close = lambda _: ctypes.PyDLL(None).sleep(3600)", stop_s=1) as sidecar:
        sidecar.process.terminate()
        assert sidecar.process.wait(WAIT_S) == -signal.SIGALRM
    assert STOP_S + 1 < 10, "the alarm comes a second after the orderly end"


def test_while_a_tier_holds_up_its_start_it_ends_at_once(folder):
    sidecar = hanging(folder, "DiskTier.prepare = hang", stop_s=3600)
    sidecar.launch()
    try:
        eventually(lambda: "hanging" in sidecar.log())
        sidecar.process.terminate()
        assert sidecar.process.wait(WAIT_S) == 0
    finally:
        sidecar.kill()


def test_its_successor_takes_the_socket_and_the_port_while_it_still_writes(folder, open_rig, cpu):
    with hanging(folder, HANGS["write"], stop_s=3600) as old:
        rig = open_rig(cpu, server=old.socket)
        rig.store(PROMPT)
        assert old.get("/healthz") == "ok\n"
        old.process.terminate()
        with SidecarProcess(folder, "--memory-size", "1MiB", "--http-port", old.port) as new:
            eventually(lambda: rig.store(PROMPT).tokens == len(PROMPT))
            assert (new.port, new.figure("pool_used_bytes") > 0, old.process.poll()) == (old.port, True, None)


@pytest.mark.parametrize("held", ["socket", "memory"])
def test_its_successor_waits_for_what_it_still_holds(folder, open_sidecar, open_rig, cpu, held):
    """The host has room for one pool only, until the file `freed` appears."""
    freed = folder / "freed"
    short_of_memory = (
        "import os; from kvhal.sidecar import server\n"
        f"server.available_host_bytes = lambda: os.path.exists({str(freed)!r}) << 20"
    )
    free = open_sidecar().close if held == "socket" else freed.touch
    new = SidecarProcess(folder, "--memory-size", "1MiB", prelude=short_of_memory * (held == "memory"))
    new.launch()
    try:
        eventually(lambda: "in case a sidecar is stopping" in new.log())
        free()
        eventually(lambda: "Serving at" in new.log())
        assert open_rig(cpu, server=new.socket).store(PROMPT).tokens == len(PROMPT)
    finally:
        new.kill()


def test_it_leaves_the_socket_of_a_successor_that_started_in_a_wiped_folder(
    folder, open_sidecar, open_rig, cpu
):
    old = open_sidecar()
    shutil.rmtree(folder)
    new = open_sidecar()
    old.close()
    assert open_rig(cpu, server=folder / "socket").store(PROMPT).tokens == len(PROMPT)
    assert new.state.store.pool.used_bytes
