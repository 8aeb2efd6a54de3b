"""The servers that a benchmark starts, all on loopback, and how each cache's hits are counted."""

import contextlib
import http.client
import json
import math
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.row import UnprovenError
from kvhal.admin.verify.client import Client
from kvhal.admin.verify.metrics import Scrape
from kvhal.errors import SetupError

HOST = "127.0.0.1"
BLOCK_TOKENS = 128
CHUNK_TOKENS = 256
PATIENCE_S = 900
_STOP_S = 8
# vLLM starts each line of a traceback with its process, or its place in the source, in brackets.
_EXCEPTION = re.compile(r"(?:^|[\])] )([\w.]*(?:Error|Exception)(?:: .*)?)$", re.MULTILINE)
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_SERVER_DEV_MODE": "1",
    "PYTHONHASHSEED": "0",
}
LMCACHE_MODES = ("lmcache_driven", "engine_driven")
"""Which is faster depends on the machine, so the benchmarks try both."""
LMCACHE_THREADS = len(os.sched_getaffinity(0))

Found = TypeVar("Found")


class Model(NamedTuple):
    name: str
    token_bytes: int
    """Of KV, in float32 unless it is served in another type."""


class Engine:
    """A `vllm serve`."""

    def __init__(self, name: str, port: int, rig: "Rig") -> None:
        self.name = name
        self.client = Client(f"http://{HOST}:{port}", None, rig.patience_s)
        self._port = port
        self._rig = rig

    def await_start(self) -> None:
        self._rig.await_port(self._port, "/health")
        self.client.choose_model(None)
        for token in range(3):  # A connector introduces itself in the first steps.
            self.client.complete([token + 300] * 4, 2)

    def scrape(self) -> Scrape:
        """They travel only with engine steps."""
        if (figures := self.client.scrape()) is None:
            raise UnprovenError(f"{self.name} shows no metrics")
        return figures

    def forget_device_cache(self) -> None:
        self._rig.until(self.client.reset_prefix_cache, f"{self.name} to empty its prefix cache")


class LMCacheServer(NamedTuple):
    mode: str
    lower_tier: str
    port: int
    http_port: int

    @property
    def connector(self) -> dict[str, object]:
        return {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_connector_extra_config": {"lmcache.mp.host": f"tcp://{HOST}", "lmcache.mp.port": self.port},
        }

    @property
    def variables(self) -> dict[str, str]:
        return {"LMCACHE_MP_TRANSFER_MODE": self.mode}

    def clear_memory(self) -> None:
        call(self.http_port, "POST", "/cache/clear")

    def counter(self, name: str) -> int:
        return metrics(self.http_port)[f"lmcache_mp_{name}_total"]


class Sidecar(NamedTuple):
    socket: Path
    http_port: int

    def is_idle(self) -> bool:
        """A record is leased until every lower tier has it."""
        return metrics(self.http_port)["kvhal_pool_leased_bytes"] == 0


def kvhal_connector(**settings: object) -> dict[str, object]:
    return {"kv_connector": "KVHalConnector", "kv_connector_extra_config": settings}


class Rig(contextlib.ExitStack):
    """Starts servers side by side, and stops them all at its end."""

    def __init__(self, folder: Path, logs: Path, patience_s: float = PATIENCE_S) -> None:
        super().__init__()
        self.folder = folder
        self.logs = logs
        self.patience_s = patience_s
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._ports: set[int] = set()
        self.callback(self._stop)

    @contextlib.contextmanager
    def nested(self) -> Iterator["Rig"]:
        """Another, whose servers and files go sooner."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder, Rig(Path(folder), self.logs) as rig:
            yield rig

    def engine(
        self,
        name: str,
        model: Model,
        connector: Mapping[str, object] | LMCacheServer | None,
        *flags: object,
        longest_tokens: int,
        kv_tokens: int,
    ) -> Engine:
        """One for the CPU, with KV memory for `kv_tokens`."""
        kv_bytes = (kv_tokens + BLOCK_TOKENS) * model.token_bytes  # vLLM keeps one block empty.
        sizes = ["--dtype", "float32", "--block-size", BLOCK_TOKENS, "--max-model-len", longest_tokens]
        return self.vllm(name, model, connector, [*sizes, "--kv-cache-memory-bytes", kv_bytes, *flags], {})

    def vllm(
        self,
        name: str,
        model: Model,
        connector: Mapping[str, object] | LMCacheServer | None,
        flags: Sequence[object],
        variables: Mapping[str, str],
    ) -> Engine:
        port = self._free_port()
        command = [_program("vllm"), "serve", model.name, "--host", HOST, "--port", port, "--enforce-eager"]
        command += ["--gpu-memory-utilization", 0.05, "--max-num-seqs", 8]
        command += ["--skip-tokenizer-init", "--enable-prompt-tokens-details", *flags]
        if isinstance(connector, LMCacheServer):
            variables, connector = {**variables, **connector.variables}, connector.connector
        if connector is not None:
            command += ["--kv-transfer-config", json.dumps({"kv_role": "kv_both", **connector})]
        self._start(name, command, variables)
        return Engine(name, port, self)

    def lmcache(
        self,
        mode: str,
        pool_bytes: int,
        lower_tier: str = "none",
        adapter: Mapping[str, object] | None = None,
        *flags: str,
    ) -> LMCacheServer:
        server = LMCacheServer(mode, lower_tier, self._free_port(), self._free_port())
        command = [_program("lmcache"), "server", "--host", HOST, "--port", server.port]
        command += ["--http-host", HOST, "--http-port", server.http_port, "--chunk-size", CHUNK_TOKENS]
        command += ["--l1-size-gb", pool_bytes / 2**30, "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        command += ["--supported-transfer-mode", mode, *flags]
        if adapter:
            command += ["--l2-adapter", json.dumps(adapter)]
        if mode == "engine_driven":  # Without shared memory it is several times slower.
            command += ["--shm-name", f"lmcache_bench_{os.getpid()}_{server.port}"]
        threads = {"OMP_NUM_THREADS": str(LMCACHE_THREADS)}
        self._start(f"lmcache-server-{mode}-{lower_tier}", command, server.variables | threads)
        self.await_port(server.http_port, "/healthcheck")
        return server

    def sidecar(self, *flags: object) -> Sidecar:
        # A socket's path must be short.
        sidecar = Sidecar(
            Path(self.enter_context(tempfile.TemporaryDirectory())) / "socket", self._free_port()
        )
        command = [_program("kvhal"), "serve", "--server", sidecar.socket, "--http-port", sidecar.http_port]
        self._start(f"sidecar-{len(self._processes)}", [*command, *flags], {})
        self.await_port(sidecar.http_port, "/metrics")
        return sidecar

    def valkey(self, name: str) -> int:
        port, program = self._free_port(), shutil.which("valkey-server") or "redis-server"
        command = [program, "--bind", HOST, "--port", port, "--save", "", "--dir", self.folder]
        command += ["--maxmemory", "4gb", "--maxmemory-policy", "allkeys-lru"]
        self._start(name, command, {})
        self.until(lambda: "Ready to accept" in self._log(name).read_text(), "Valkey")
        return port

    def delaying_proxy(self, server_port: int, delay_s: float) -> int:
        def listens() -> bool:
            with contextlib.suppress(OSError), socket.create_connection((HOST, port)):
                return True
            return False

        port, script = self._free_port(), Path(__file__).with_name("delaying_proxy.py")
        self._start(f"proxy-{delay_s}", [sys.executable, script, port, server_port, delay_s], {})
        self.until(listens, "the proxy")
        return port

    def await_port(self, port: int, path: str) -> None:
        def answers() -> bool:
            with contextlib.suppress(SetupError):
                return call(port, "GET", path) is not None
            return False

        self.until(answers, f"a server on port {port}", pause_s=0.2)

    def until(self, check: Callable[[], Found], what: str, pause_s: float = 0.05) -> Found:
        deadline = time.monotonic() + self.patience_s
        while not (found := check()):
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise SetupError(f"{name} has ended; see {self._log(name)}")
            if time.monotonic() > deadline:
                raise UnprovenError(f"gave up waiting for {what}; see {self.logs}")
            time.sleep(pause_s)
        return found

    def cause_of_death(self) -> str | None:
        """The first exception with a traceback in the log of a server that has ended."""
        for name, process in self._processes.items():
            log = self._log(name).read_text(errors="replace").partition("Traceback (most recent")[2]
            if process.poll() is not None and (found := _EXCEPTION.search(log)):
                return found[1][:300]
        return None

    def _start(self, name: str, command: list[Any], variables: Mapping[str, str]) -> None:
        with self._log(name).open("w") as log:
            self._processes[name] = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, **VARIABLES, **variables},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _stop(self) -> None:
        # LMCache moves an engine's KV into shared-memory files, and leaves them behind.
        left = {file for process in self._processes.values() for file in _shared_files(process.pid)}
        for process in self._processes.values():
            process.terminate()
        deadline = time.monotonic() + _STOP_S
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for file in left:
            file.unlink(missing_ok=True)

    def _log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def _free_port(self) -> int:
        """Below the system's range: a server takes long to bind, and any connection could get it first."""
        own_range = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
        while True:
            port = random.randrange(10_000, max(int(own_range[0]), 20_000))
            with contextlib.suppress(OSError), socket.create_server((HOST, port)):
                if port not in self._ports:
                    self._ports.add(port)
                    return port


def call(port: int, method: str, path: str) -> str:
    try:
        with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=PATIENCE_S)) as connection:
            connection.request(method, path)
            reply = connection.getresponse()
            if reply.status == 200:
                return reply.read().decode()
            raise SetupError(f"{path} on port {port} answered {reply.status}")
    except OSError as error:
        raise SetupError(f"{path} on port {port}: {error}") from None


def metrics(port: int) -> Counter[str]:
    """Each summed over its labels."""
    totals = Counter[str]()
    for family in text_string_to_metric_families(call(port, "GET", "/metrics")):
        for sample in family.samples:
            totals[sample.name] += int(sample.value) if math.isfinite(sample.value) else 0
    return totals


def _program(name: str) -> Path:
    """Beside this Python, unless that is the system's."""
    beside = Path(sys.executable).with_name(name)
    return beside if beside.exists() else Path(shutil.which(name) or name)


def _shared_files(pid: int) -> set[Path]:
    """The files of LMCache's that the process has mapped."""
    with contextlib.suppress(OSError):
        paths = (line.split()[-1] for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
        return {Path(path) for path in paths if path.startswith("/dev/shm/lmcache")}
    return set()
