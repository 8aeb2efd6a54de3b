"""A real `kvhal serve`, as a process."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

from tests.engine.rig import eventually

_MAIN = "import sys; from kvhal.cli import main; sys.exit(main(sys.argv[1:]))"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class SidecarProcess:
    def __init__(self, folder, *flags, prelude=None):
        """`prelude` is Python that runs in the process first."""
        self.socket, self._log = Path(folder, "socket"), Path(folder, "sidecar.log")
        program = ["-m", "kvhal"] if prelude is None else ["-c", f"{prelude}\n{_MAIN}"]
        self._command = [sys.executable, *program, "serve", "--server", str(self.socket)]
        self._command += ["--http-port", "0", *map(str, flags)]
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def launch(self):
        variables = os.environ | {"OMP_NUM_THREADS": "1", "KVHAL_LOG_LEVEL": "INFO"}
        self._log.unlink(missing_ok=True)  # A predecessor may still write to its own.
        with open(self._log, "w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=variables)

    def start(self):
        self.launch()
        eventually(lambda: "Status on" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()
        self.port = int(re.search(r"Status on 127\.0\.0\.1 port (\d+)", self.log())[1])
        return self

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def log(self):
        return self._log.read_text()

    def get(self, page):
        with _direct.open(f"http://127.0.0.1:{self.port}{page}", timeout=60) as reply:
            return reply.read().decode()

    def status(self):
        return json.loads(self.get("/status"))

    def figure(self, name):
        return self.status()["figures"].get(name, 0)
