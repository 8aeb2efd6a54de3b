"""An engine on the Python API: clients that look up, restore, compute and store, and check every byte."""

import ctypes
import hashlib
import json
import random
import threading
import time
import traceback
from collections import Counter

import torch

from kvhal import Cache, Group
from kvhal.hal import open_device

CLIENTS = 4
TIMEOUT_S = 2.0
CHUNK_TOKENS = 16
_BLOCK_TOKENS = 8
_BLOCKS_PER_CHUNK = CHUNK_TOKENS // _BLOCK_TOKENS
_LAYERS = 2
_PAGE_BYTES = 4096
_MOST_CHUNKS = 10
_CLIENT_BLOCKS = _MOST_CHUNKS * _BLOCKS_PER_CHUNK + 4
_THINK_S = 0.6
_CHATS = 160
_NEW_CHATS_PER_S = 2
_HUNG_S = 60
_TICK_S, FROZEN_S = 0.05, 0.5


def tokens_of(chat, chunks):
    """Chats open with one of a few shared chunks, so that engines also race for the same records."""
    return ([chat % 8] * CHUNK_TOKENS + [chat, *range(chunks * CHUNK_TOKENS)])[: chunks * CHUNK_TOKENS]


class AwakeClock:
    """Leaves out each spell of over `FROZEN_S` in which the process did not run, as while it is stopped."""

    def __init__(self):
        self._last = (time.monotonic(), 0.0)
        threading.Thread(target=self._tick, daemon=True).start()

    def now(self):
        return self._read()[1]

    def _read(self):
        (then, awake), now = self._last, time.monotonic()
        return now, awake + (now - then if now - then <= FROZEN_S else 0)

    def _tick(self):
        while True:
            time.sleep(_TICK_S)
            self._last = self._read()


class Client:
    """It owns some blocks, and keeps an image of what they must hold."""

    def __init__(self, engine, number):
        self._engine, self.dice = engine, random.Random(f"{engine.seed} {number}")
        self._first = number * _CLIENT_BLOCKS
        size = _CLIENT_BLOCKS * _PAGE_BYTES
        starts = [layer[self._first].data_ptr() for layer in engine.layers]
        self._memory = [memoryview((ctypes.c_ubyte * size).from_address(at)).cast("B") for at in starts]
        self._image = [bytearray(memory) for memory in self._memory]

    def request(self, tokens, probe=False):
        """Logs what happened. Returns the tokens restored, by tier."""
        line = Counter()
        try:
            self._serve(tokens, line)
        except Exception:  # noqa: BLE001 - the verdict reports it
            line["error"] = traceback.format_exc()
        self._engine.log({**line, "mode": self._engine.mode, "probe": probe, "at": time.time()})
        return line.get("tiers", {})

    def _serve(self, tokens, line):
        shard = self._engine.shard
        blocks = self.dice.sample(range(_CLIENT_BLOCKS), len(tokens) // _BLOCK_TOKENS)
        table = [self._first + block for block in blocks]
        pages = [
            (layer, slice(block * _PAGE_BYTES, (block + 1) * _PAGE_BYTES), place)
            for place, block in enumerate(blocks)
            for layer in range(_LAYERS)
        ]
        for layer, span, _ in pages:  # Or an earlier request's bytes might pass for a restore.
            self._memory[layer][span] = self._image[layer][span] = b"\xa5" * _PAGE_BYTES
        restored = 0
        if found := self._timed(line, "lookup", lambda: shard.lookup(tokens)):
            result = self._timed(
                line, "restore", lambda: shard.restore(tokens[:found], table).result(_HUNG_S)
            )
            restored = result.tokens
            line["tiers"], line["failure"] = dict(result.tokens_by_tier), result.failure
        for layer, span, place in pages:
            prefix = repr((layer, tokens[: (place + 1) * _BLOCK_TOKENS])).encode()
            self._image[layer][span] = kv = hashlib.shake_128(prefix).digest(_PAGE_BYTES)
            if place * _BLOCK_TOKENS < restored:
                line["checked_bytes"] += _PAGE_BYTES
            else:
                self._memory[layer][span] = kv
        self._compare(line)
        if restored < len(tokens):
            self._timed(line, "store", lambda: shard.store(tokens, table).result(_HUNG_S))

    def _compare(self, line):
        """All of its blocks, so that a stray or a late write shows too."""
        for memory, image in zip(self._memory, self._image, strict=True):
            if image != (actual := bytes(memory)):
                line["wrong_bytes"] += sum(got != want for got, want in zip(actual, image, strict=True))
                memory[:] = image

    def _timed(self, line, name, call):
        began = self._engine.clock.now()
        result = call()
        line[name] = round(self._engine.clock.now() - began, 3)
        return result


class Engine:
    """The methods below `log` are those that the run calls from its own process."""

    def __init__(self, mode, seed, began, log_file, settings):
        self.mode, self.seed, self._began = mode, seed, began
        self._log = open(log_file, "ab", buffering=0)  # noqa: SIM115 - for the life of the process
        self.clock = AwakeClock()
        shape = ((CLIENTS + 1) * _CLIENT_BLOCKS, _BLOCK_TOKENS, _PAGE_BYTES // _BLOCK_TOKENS)
        self.layers = [torch.zeros(shape, dtype=torch.uint8) for _ in range(_LAYERS)]
        self._cache = Cache(
            open_device("cpu"), chunk_tokens=CHUNK_TOKENS, timeout=f"{TIMEOUT_S}s", **settings
        )
        self.shard = self._cache.attach(Group(self.layers, _BLOCK_TOKENS), model="chaos")
        self._prober, *clients = (Client(self, number) for number in range(CLIENTS + 1))
        self._ending, self._rush_until, self._wake = False, 0.0, threading.Condition()
        self._threads = [threading.Thread(target=self._chat, args=(one,), daemon=True) for one in clients]
        for thread in self._threads:
            thread.start()

    def log(self, line):
        self._log.write(json.dumps(line).encode() + b"\n")

    def rush(self, seconds):
        """No think time for a moment, so that a fault finds transfers under way."""
        with self._wake:
            self._rush_until = time.monotonic() + seconds
            self._wake.notify_all()

    def probe(self, tokens):
        return self._prober.request(tokens, probe=True)

    def stats(self):
        return self._cache.stats()

    def store_probe(self, tokens):
        """Returns the key of its last record."""
        self.probe(tokens)
        return self.shard.spaces[0].key(self.shard._hashes(tokens)[-1]).hex()

    def end(self):
        self._ending = True
        self.rush(_HUNG_S)
        for thread in self._threads:
            thread.join(_HUNG_S)
            if thread.is_alive():
                self.log({"mode": self.mode, "probe": False, "error": "a request never ended"})

    def _chat(self, client):
        while not self._ending:
            newest = _CHATS + int((time.monotonic() - self._began) * _NEW_CHATS_PER_S)
            chat = newest - int(client.dice.random() ** 2 * _CHATS)
            client.request(tokens_of(chat, client.dice.randint(1, _MOST_CHUNKS)))
            with self._wake:
                if time.monotonic() > self._rush_until:
                    self._wake.wait(client.dice.uniform(0, 2 * _THINK_S))


def serve(pipe, *arguments):
    torch.set_num_threads(1)
    engine = Engine(*arguments)
    while True:
        name, *rest = pipe.recv()
        pipe.send(getattr(engine, name)(*rest))
