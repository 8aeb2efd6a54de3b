import os
import signal
import tempfile

from tests.engine.rig import WAIT_S
from tests.sidecar.sidecar import SidecarProcess


def test_a_signal_stops_the_sidecar_whichever_thread_gets_it():
    with tempfile.TemporaryDirectory() as folder, SidecarProcess(folder, "--memory-size", "2MiB") as sidecar:
        assert sidecar.get("/healthz") == "ok\n"
        threads = sorted(map(int, os.listdir(f"/proc/{sidecar.process.pid}/task")))
        threads.remove(sidecar.process.pid)
        os.kill(threads[0], signal.SIGTERM)  # Linux then prefers that thread.
        assert sidecar.process.wait(WAIT_S) == 0
        assert not sidecar.socket.exists()
