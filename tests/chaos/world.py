"""The processes of a chaos run: a Valkey, a sidecar and four engines, over one small disk.

Engines and the sidecar are forked, which spares each start the import of torch. So start them only while
this process has one thread.
"""

import itertools
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kvhal.sidecar.http  # noqa: F401 - so that no start of the sidecar imports it
from kvhal.cli import main
from kvhal.logs import show_logs
from tests.chaos import engine
from tests.engine.rig import WAIT_S, eventually
from tests.stores.servers import Valkey, free_port

MODES = ("worker", "server", "own")
"""Through the sidecar in either transfer mode, or with a pool of its own over the same disk and store."""
TIERS = ("memory", "disk", "valkey")
_PROBE_S = 0.4
_FORK = multiprocessing.get_context("fork")


class Child:
    def __init__(self, name, log, target, *arguments):
        def run():
            descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
            show_logs("WARNING")
            target(*arguments)

        assert threading.active_count() == 1
        self.process = _FORK.Process(target=run, daemon=True)
        self.process.start()
        self.name = f"{name} {self.process.pid}"

    def end(self, number=signal.SIGKILL):
        assert self.process.is_alive(), f"{self.name} ended by itself"
        os.kill(self.process.pid, number)
        self.process.join(WAIT_S)
        assert self.process.exitcode == (-number if number == signal.SIGKILL else 0), self.name

    def stop(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def usage(self):
        """Pages of files are left out of memory: a forked process maps its libraries' as it comes to them."""
        folder = Path(f"/proc/{self.process.pid}")
        status = dict(re.findall(r"(\w+):\s+(\d+)", (folder / "status").read_text()))
        memory_mib = (int(status["RssAnon"]) + int(status["RssShmem"])) / 1024
        descriptors = len(os.listdir(folder / "fd"))
        return {"memory_mib": memory_mib, "descriptors": descriptors, "threads": int(status["Threads"])}


class EngineChild(Child):
    def __init__(self, mode, log, *arguments):
        self.mode, self._lock = mode, threading.Lock()
        self._pipe, theirs = _FORK.Pipe()
        with theirs:
            super().__init__(f"{mode} engine", log, engine.serve, theirs, mode, *arguments)

    def ask(self, *call):
        with self._lock:
            self._pipe.send(call)
            assert self._pipe.poll(5 * WAIT_S), f"{self.name} does not answer {call[0]}"
            return self._pipe.recv()


class World:
    """`lasting` has an engine of each mode, never killed, so that a leak adds up. `mortal` is the fourth."""

    def __init__(self, stack, folder, seed):
        self._folder, self._seed, self._began = folder, seed, time.monotonic()
        self.disk, self.requests_file = folder / "disk", folder / "requests.jsonl"
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", self.disk], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", self.disk], check=True)
        self.store = stack.enter_context(Valkey(maxmemory="32mb", maxmemory_policy="allkeys-lru"))
        self._socket, self._port = self.store.folder / "sidecar", free_port()
        self._tiers = {"memory_size": "2MiB", "disk_size": "6MiB"}
        self._tiers |= {"disk_path": str(self.disk), "remote_url": self.store.url}
        self._births, self._probes = itertools.count(), itertools.count(1 << 30)
        stack.callback(lambda: [child.kill() for child in multiprocessing.active_children()])
        self.start_sidecar()
        self.lasting = {mode: self.start_engine() for mode in MODES}
        self.mortal = self.start_engine()

    @property
    def engines(self):
        return [*self.lasting.values(), self.mortal]

    def start_sidecar(self):
        """Returns once its socket accepts."""
        flags = {**self._tiers, "server": self._socket, "timeout": f"{engine.TIMEOUT_S}s"}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        command = ["serve", *flags, f"--http-port={self._port}"]
        self.sidecar = Child("sidecar", self._folder / "sidecar.log", main, command)

        def accepts():
            with socket.socket(socket.AF_UNIX) as connection:
                return connection.connect_ex(str(self._socket)) == 0

        eventually(accepts)

    def start_engine(self):
        """Each has the next mode. Returns once it serves."""
        mode = MODES[(birth := next(self._births)) % len(MODES)]
        settings = self._tiers if mode == "own" else {"server": self._socket, "transfer_mode": mode}
        arguments = (f"{self._seed} {birth}", self._began, self.requests_file, settings)
        child = EngineChild(mode, self._folder / f"{mode}.log", *arguments)
        child.ask("stats")
        return child

    def records(self):
        return sorted(self.disk.glob("*/*/*.kv"))

    def sidecar_figures(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self._port}/status", timeout=WAIT_S) as reply:
            return json.load(reply)["figures"]

    def time_to_hit(self, patience_s):
        """For each tier, the seconds until every engine had restored from it a prompt stored since the call.

        The disk's and the store's come from an engine with another pool. None if it did not happen.
        """
        began = time.monotonic()

        def prove(tier, reader):
            own, other = self.lasting["own"], self.lasting["worker" if reader is self.mortal else "server"]
            writer = reader if tier == "memory" else other if reader.mode == "own" else own
            stored, next_store = {}, 0
            while (now := time.monotonic()) - began < patience_s:
                if now >= next_store:
                    tokens, next_store = [next(self._probes)] * engine.CHUNK_TOKENS, now + _PROBE_S
                    stored[writer.ask("store_probe", tokens)] = tokens
                for key in [key for key in stored if self._nearest_is(tier, key)]:
                    if reader.ask("probe", stored.pop(key)) == {tier: engine.CHUNK_TOKENS}:
                        return round(time.monotonic() - began, 2)
                time.sleep(_PROBE_S / 4)
            return None

        with ThreadPoolExecutor(len(TIERS) * len(self.engines)) as pool:
            proofs = {tier: [pool.submit(prove, tier, reader) for reader in self.engines] for tier in TIERS}
        return {tier: slowest([proof.result() for proof in proofs[tier]]) for tier in TIERS}

    def _nearest_is(self, tier, key):
        """Whether the record has reached the tier. For the store, the disk's copy is then removed."""
        file = self.disk / "kvhal-v1" / key[-2:] / f"{key}.kv"
        if tier != "valkey":
            return tier == "memory" or file.exists()
        if arrived := self.store.call("EXISTS", f"kvhal-v1:{{{key}}}") and file.exists():
            file.unlink(missing_ok=True)
        return arrived


def slowest(times):
    return None if None in times else max(times)
