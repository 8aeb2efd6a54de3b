"""The processes of a chaos run: a Valkey, a sidecar, four engines and two ranks, over one small disk.

Engines and the sidecar are forked, which spares each start the import of torch. So start them only while
this process has one thread.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kvhal.sidecar.http  # noqa: F401 - so that no start of the sidecar imports it
from kvhal.cli import main
from kvhal.logs import show_logs
from kvhal.sidecar import private_process
from tests.chaos import engine, machine
from tests.chaos.client import CHUNK_TOKENS
from tests.engine.rig import WAIT_S, eventually
from tests.stores.servers import Valkey, free_port

MODES = ("worker", "server", "own", "rank")
"""Through the sidecar in either transfer mode, with a pool of its own, or through a private sidecar."""
TIERS = ("memory", "disk", "valkey")
DISK_BYTES, FILE_SYSTEM_BYTES = 8 << 20, 16 << 20
STORE_OPTIONS = {"maxmemory": "32mb", "maxmemory_policy": "allkeys-lru"}
PATIENCE_S = 30
_PROBE_S = 0.4
_NEWEST_PROMPTS = 8
_FORK = multiprocessing.get_context("fork")


class Process:
    def __init__(self, name, pid):
        self.name, self.pid = f"{name} {pid}", pid

    def signal(self, number):
        assert self.lives(), f"{self.name} ended by itself"
        os.kill(self.pid, number)

    def stop(self):
        self.signal(signal.SIGSTOP)

    def resume(self):
        self.signal(signal.SIGCONT)

    def lives(self):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return "State:\tZ" not in Path(f"/proc/{self.pid}/status").read_text()
        return False

    def usage(self):
        """Pages of files are left out of memory: a forked process maps its libraries' as it comes to them."""
        folder = Path(f"/proc/{self.pid}")
        status = dict(re.findall(r"(\w+):\s+(\d+)", (folder / "status").read_text()))
        memory_mib = (int(status["RssAnon"]) + int(status["RssShmem"])) / 1024
        descriptors = len(os.listdir(folder / "fd"))
        return {"memory_mib": memory_mib, "descriptors": descriptors, "threads": int(status["Threads"])}


class Child(Process):
    killed = False

    def __init__(self, name, log, target, *arguments):
        def run():
            descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
            show_logs("WARNING")
            machine.install()
            target(*arguments)

        assert threading.active_count() == 1
        self.process = _FORK.Process(target=run, daemon=True)
        self.process.start()
        super().__init__(name, self.process.pid)

    def kill(self):
        self.signal(signal.SIGKILL)
        eventually(lambda: self.process.exitcode is not None)  # `join` would wait for its forked children.
        assert self.process.exitcode == -signal.SIGKILL, self.name
        self.killed = True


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
    """`lasting` has engines that are never killed, so that a leak adds up. `mortal` is the fourth engine.

    The `ranks` share a private sidecar, which the first of them starts.
    """

    def __init__(self, stack, folder, seed):
        self._folder, self._seed, self._began = folder, seed, time.monotonic()
        self.disk, self.requests_file = folder / "disk", folder / "requests.jsonl"
        self.strikes, self.met, self.unmet, self.slowest_stop_s = Counter(), Counter(), Counter(), 0
        self.disk.mkdir()
        size = f"size={FILE_SYSTEM_BYTES}"
        subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", self.disk], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", self.disk], check=True)
        self.store = stack.enter_context(Valkey(**STORE_OPTIONS))
        self.socket = self.store.folder / "run" / "sidecar"
        self._tiers = {"memory_size": "2MiB", "disk_size": f"{DISK_BYTES}B"}
        self._tiers |= {"disk_path": str(self.disk), "remote_url": self.store.url}
        self._births, self._probes = itertools.count(), itertools.count(1 << 30)
        self._mortals = itertools.cycle([("worker", "cpu"), ("server", "cpu"), ("own", "sim")])
        stack.callback(lambda: [child.kill() for child in multiprocessing.active_children()])
        self.start_sidecar()
        platforms = {"worker": "sim", "server": "cpu", "own": "cpu"}
        self.lasting = {mode: self._start_engine(mode, platform) for mode, platform in platforms.items()}
        self.mortal = self.start_mortal()
        self.ranks = [self.start_rank(number) for number in range(2)]

    @property
    def engines(self):
        return [one for one in (*self.lasting.values(), self.mortal, *self.ranks) if not one.killed]

    def start_sidecar(self):
        """Returns once its socket accepts."""
        self._port = free_port()
        flags = {**self._tiers, "server": self.socket, "timeout": f"{engine.TIMEOUT_S}s"}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        command = ["serve", *flags, f"--http-port={self._port}"]
        self.sidecar = Child("sidecar", self._folder / "sidecar.log", lambda: sys.exit(main(command)))
        eventually(self.sidecar_accepts)

    def sidecar_accepts(self):
        with socket.socket(socket.AF_UNIX) as connection:
            return connection.connect_ex(str(self.socket)) == 0

    def start_mortal(self):
        """Each has the next mode."""
        return self._start_engine(*next(self._mortals))

    def start_rank(self, number):
        return self._start_engine("rank", ("cpu", "sim")[number])

    def private_sidecar(self):
        """None while there is none. The run has a process namespace of its own."""
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                if private_process.__name__.encode() in file.read_bytes():
                    return Process("private sidecar", int(file.parent.name))
        return None

    def rush(self, seconds):
        for one in self.engines:
            one.ask("rush", seconds)

    def expect(self, what, condition, patience_s=PATIENCE_S):
        """Waits for the condition. If it does not come true, the run goes on, and the verdict has it."""
        deadline = time.monotonic() + patience_s
        while not (met := condition()) and time.monotonic() < deadline:
            time.sleep(0.02)
        (self.met if met else self.unmet)[what] += 1
        if not met:
            print(time.strftime("%X"), "not met:", what, file=sys.stderr, flush=True)
        return met

    def hits(self, one):
        one.ask("probe", tokens := self._new_probe())
        return bool(one.ask("probe", tokens))

    def keeps_newest(self, tier):
        """Whether several new prompts come to be in the tier together, so none made way for the next."""
        writer, deadline = self.lasting["own"], time.monotonic() + 1
        keys = [writer.ask("store_probe", self._new_probe()) for _ in range(_NEWEST_PROMPTS)]
        while not (kept := all(self._holds(tier, key) for key in keys)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return kept

    def records(self):
        return sorted(self.disk.glob("*/*/*.kv"))

    def sidecar_figures(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self._port}/status", timeout=WAIT_S) as reply:
            return json.load(reply)["figures"]

    def time_to_hit(self, patience_s):
        """For each tier, the seconds until every engine had restored from it a prompt stored since the call.

        The disk's and the store's come from an engine with another pool, and a rank's hit in memory from the
        other rank. None if it did not happen.
        """
        began = time.monotonic()

        def prove(tier, reader):
            own, other = self.lasting["own"], self.lasting["worker" if reader is self.mortal else "server"]
            writer = reader if tier == "memory" else other if reader.mode == "own" else own
            if writer in self.ranks:
                writer = self.ranks[writer is self.ranks[0]]
            stored, next_store = {}, 0
            while (now := time.monotonic()) - began < patience_s:
                if now >= next_store:
                    tokens, next_store = self._new_probe(), now + _PROBE_S
                    stored[writer.ask("store_probe", tokens)] = tokens
                for key in [key for key in stored if self._nearest_is(tier, key)]:
                    if reader.ask("probe", stored.pop(key)) == {tier: CHUNK_TOKENS}:
                        return round(time.monotonic() - began, 2)
                time.sleep(_PROBE_S / 4)
            return None

        with ThreadPoolExecutor(len(TIERS) * len(self.engines)) as pool:
            proofs = {tier: [pool.submit(prove, tier, reader) for reader in self.engines] for tier in TIERS}
        return {tier: slowest([proof.result() for proof in proofs[tier]]) for tier in TIERS}

    def _start_engine(self, mode, platform):
        """Returns once it serves."""
        settings = self._tiers if mode in ("own", "rank") else {"server": self.socket, "transfer_mode": mode}
        arguments = (
            platform,
            f"{self._seed} {next(self._births)}",
            self._began,
            self.requests_file,
            settings,
        )
        child = EngineChild(mode, self._folder / f"{mode}.log", *arguments)
        child.ask("stats")
        return child

    def _new_probe(self):
        return [next(self._probes)] * CHUNK_TOKENS

    def _file(self, key):
        return self.disk / "kvhal-v1" / key[-2:] / f"{key}.kv"

    def _holds(self, tier, key):
        return (
            self._file(key).exists() if tier == "disk" else self.store.call("EXISTS", f"kvhal-v1:{{{key}}}")
        )

    def _nearest_is(self, tier, key):
        """Whether the record has reached the tier. For the store, the disk's copy is then removed."""
        if tier != "valkey":
            return tier == "memory" or self._holds(tier, key)
        if arrived := self._holds(tier, key) and self._holds("disk", key):
            self._file(key).unlink(missing_ok=True)
        return arrived


def slowest(times):
    return None if None in times else max(times)
