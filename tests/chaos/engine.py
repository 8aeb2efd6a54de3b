"""An engine on the Python API: its clients' traffic, and the faults that strike from inside its process."""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass

import torch

from kvhal import Cache, Group, SetupError
from kvhal.config import load_settings
from kvhal.hal import open_device
from kvhal.sidecar.protocol import MOST_SHARES
from kvhal.sidecar.wire import DEAD_WRITER_S
from tests.chaos import machine
from tests.chaos.client import BLOCK_TOKENS, CHUNK_TOKENS, HUNG_S, LARGE, LAYERS, SMALL, USUAL, Client

TIMEOUT_S = 2.0
LATE_S = DEAD_WRITER_S + 0.5
"""How long after a cut the device runs its copies: longer than the sidecar waits for a dead engine's."""
_CLIENTS = {SMALL: 1, USUAL: 4, LARGE: 1}  # Two of the usual ones make no traffic: see `Engine.__init__`.
_THINK_S = 0.9
_CHATS = 160
_NEW_CHATS_PER_S = 2
_TICK_S, FROZEN_S = 0.05, 0.5
_CHILD_LIFE_S = 1.5


def tokens_of(chat, chunks):
    """Chats open with one of a few shared chunks, so that engines also race for the same records."""
    return ([chat % 8] * CHUNK_TOKENS + [chat, *range(chunks * CHUNK_TOKENS)])[: chunks * CHUNK_TOKENS]


class AwakeClock:
    """Leaves out the time while it is `paused`, and each spell of over `FROZEN_S` that the process missed."""

    def __init__(self):
        self._last, self.paused = (time.monotonic(), 0.0), False
        machine.start_thread(self._tick)

    def now(self):
        return self._read()[1]

    def _read(self):
        (then, awake), now = self._last, time.monotonic()
        return now, awake + (0 if self.paused or now - then > FROZEN_S else now - then)

    def _tick(self):
        while True:
            time.sleep(_TICK_S)
            self._last = self._read()


@dataclass
class Opened:
    cache: Cache
    shards: dict
    closed: bool = False


class Engine:
    """The public methods below `log` are those that the run calls from its own process."""

    def __init__(self, mode, platform, seed, began, log_file, settings):
        self.mode, self.seed, self._began = mode, seed, began
        self._settings = {"chunk_tokens": CHUNK_TOKENS, "timeout": f"{TIMEOUT_S}s", **settings}
        self._log = open(log_file, "ab", buffering=0)  # noqa: SIM115 - for the life of the process
        self._device, self._dice, self.clock = open_device(platform), random.Random(seed), AwakeClock()
        self.layers = {model: [self._layer(model) for _ in range(LAYERS)] for model in _CLIENTS}
        self.opened = self._open()
        clients = [
            Client(self, model, number) for model, count in _CLIENTS.items() for number in range(count)
        ]
        self._prober, self._latecomer = clients.pop(1), clients.pop(1)
        self._ending, self._rush_until, self._wake = False, 0.0, threading.Condition()
        self._faults, self._late_chats = {}, itertools.count(self._dice.randrange(1 << 28, 1 << 29))
        self._threads = [machine.start_thread(self._chat, client) for client in clients]

    def log(self, line):
        self._log.write(json.dumps({"mode": self.mode, "probe": True, **line}).encode() + b"\n")

    def rush(self, seconds):
        """No think time for a moment, so that a fault finds transfers under way."""
        with self._wake:
            self._rush_until = time.monotonic() + seconds
            self._wake.notify_all()

    def probe(self, tokens):
        return self._prober.request(tokens, probe=True)

    def stats(self):
        return self.opened.cache.stats()

    def store_probe(self, tokens):
        """Returns the key of its last record."""
        self.probe(tokens)
        shard = self.opened.shards[USUAL]
        return shard.spaces[0].key(shard._hashes(tokens)[-1]).hex()

    def cut(self):
        """Shuts down this process's connections to its sidecar, and returns how many there were."""
        count, server = 0, str(self._settings.get("server"))
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError), open_socket(int(name)) as connection:
                peer = connection.getpeername()
                if peer == server or (isinstance(peer, bytes) and peer.startswith(b"\0kvhal-")):
                    connection.shutdown(socket.SHUT_RDWR)
                    count += 1
        return count

    def begin(self, fault):
        """Strikes at once, and then again and again until `finish`."""
        over, strikes = threading.Event(), Counter()

        def repeat():
            try:
                getattr(self, f"_{fault}")(strikes)
                while not over.wait(self._dice.uniform(0.1, 0.8)):
                    getattr(self, f"_{fault}")(strikes)
            except Exception:  # noqa: BLE001 - the verdict reports it
                self.log({"error": traceback.format_exc()})

        self._faults[fault] = over, strikes, machine.start_thread(repeat)

    def relent(self, fault):
        if fault in self._faults:  # This engine may have been born since it began.
            self._faults[fault][0].set()

    def finish(self, fault):
        """Returns how often it struck."""
        if fault not in self._faults:
            return Counter()
        _, strikes, thread = self._faults.pop(fault)
        self._join([thread], HUNG_S)
        return strikes

    def attach_many(self):
        """One more than `server` mode takes, each of which takes over traffic. Returns how many it got."""
        for count in range(MOST_SHARES + 1):
            try:
                self.opened.shards[USUAL] = self._attach(self.opened.cache, USUAL)
            except SetupError as error:
                if self.mode != "server" or f"at most {MOST_SHARES} shards" not in str(error):
                    raise
                return count
        return count + 1

    def reopen(self):
        self.opened.closed = True
        self.opened.cache.close()
        while self.opened.closed:
            try:
                self.opened = self._open()
            except SetupError as error:
                if "cannot start the thread" not in str(error):
                    raise
                time.sleep(0.2)

    def end(self, patience_s):
        self._ending = True
        self.rush(patience_s)
        self._join(self._threads, patience_s)

    def _join(self, threads, patience_s):
        deadline = time.monotonic() + patience_s
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive() and (frame := sys._current_frames().get(thread.ident)):
                self.log({"hang": "".join(traceback.format_stack(frame))})

    def _layer(self, model):
        shape = (_CLIENTS[model] * model.client_blocks, BLOCK_TOKENS, model.page_bytes // BLOCK_TOKENS)
        return self._device.allocate(shape[0] * model.page_bytes).view(shape)

    def _open(self):
        if self.mode == "rank":
            cache = Cache.for_rank(self._device, load_settings(self._settings), 1, "chaos")
        else:
            cache = Cache(self._device, **self._settings)
        return Opened(cache, {model: self._attach(cache, model) for model in self.layers})

    def _attach(self, cache, model):
        return cache.attach(Group(self.layers[model], BLOCK_TOKENS), model=f"chaos {model.page_bytes}")

    def _chat(self, client):
        while not self._ending:
            newest = _CHATS + int((time.monotonic() - self._began) * _NEW_CHATS_PER_S)
            chat = newest - int(client.dice.random() ** 2 * _CHATS)
            client.request(tokens_of(chat, client.dice.randint(1, client.model.most_chunks)))
            with self._wake:
                if time.monotonic() > self._rush_until:
                    self._wake.wait(client.dice.uniform(0, 2 * _THINK_S))
                elif self.opened.closed:
                    self._wake.wait(_TICK_S)

    def _cuts(self, strikes):
        """On a simulated device the cut finds a restore's copies queued, and they run long after it."""

        @contextlib.contextmanager
        def late():
            self.clock.paused = True
            try:
                with self._device.stalled():
                    yield
                    time.sleep(0.2)
                    strikes["cut connections"] += (count := self.cut())
                    strikes["late copies"] += bool(count)
                    time.sleep(LATE_S)
            finally:
                self.clock.paused = False

        if self._device.platform == "sim":
            tokens = tokens_of(next(self._late_chats), USUAL.most_chunks)
            self._latecomer.request(tokens, probe=True)
            self._latecomer.request(tokens, probe=True, around_restore=late)
        else:
            strikes["cut connections"] += self.cut()

    def _reopenings(self, strikes):
        self.rush(0.1)
        time.sleep(self._dice.uniform(0.01, 0.05))
        self.reopen()
        strikes["closes under load"] += 1

    def _forks(self, strikes):
        """The child must be told that the cache is not its own. It lingers, with all that it inherited."""
        opened = self.opened
        if not (child := os.fork()):
            refusals = 0
            try:
                signal.alarm(HUNG_S // 2)
                shard, tokens = opened.shards[USUAL], tokens_of(0, 1)
                calls = (shard.lookup, lambda tokens: shard.restore(tokens, [0, 1]).result())
                for call in (*calls, lambda _: opened.cache.flush()):
                    try:
                        call(tokens)
                    except ValueError as error:
                        refusals += "fork" in str(error)
                opened.cache.close()
                time.sleep(_CHILD_LIFE_S)
            finally:
                os._exit(3 - refusals)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0, f"a forked child ended with {status}"
        strikes["forks"] += 1


def open_socket(descriptor):
    if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
        raise OSError("not a socket")
    return socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM)


def serve(pipe, *arguments):
    torch.set_num_threads(1)
    engine = Engine(*arguments)
    while True:
        name, *rest = pipe.recv()
        pipe.send(getattr(engine, name)(*rest))
