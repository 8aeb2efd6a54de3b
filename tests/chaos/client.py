"""One client of an engine: it looks up, restores, computes and stores, and checks every byte."""

import contextlib
import ctypes
import hashlib
import random
import time
import traceback
from collections import Counter
from typing import NamedTuple

CHUNK_TOKENS = 16
BLOCK_TOKENS = 8
LAYERS = 2
HUNG_S = 60


class Model(NamedTuple):
    page_bytes: int
    most_chunks: int

    @property
    def client_blocks(self):
        return self.most_chunks * CHUNK_TOKENS // BLOCK_TOKENS + 4


SMALL, USUAL, LARGE = Model(1024, 10), Model(4096, 10), Model(24_576, 3)
"""Their records have 8, 20 and 100 KiB, and share every pool and tier."""


class Client:
    """It owns some blocks, and keeps an image of what they must hold."""

    def __init__(self, engine, model, number):
        self._engine, self.model = engine, model
        self.dice = random.Random(f"{engine.seed} {model} {number}")
        self._first = number * model.client_blocks
        size = model.client_blocks * model.page_bytes
        starts = [layer[self._first].data_ptr() for layer in engine.layers[model]]
        self._memory = [memoryview((ctypes.c_ubyte * size).from_address(at)).cast("B") for at in starts]
        self._image = [bytearray(memory) for memory in self._memory]

    def request(self, tokens, probe=False, around_restore=contextlib.nullcontext):
        """Logs what happened. Returns the tokens restored, by tier."""
        line, opened = Counter(), self._engine.opened
        try:
            self._serve(opened.shards[self.model], tokens, line, around_restore)
        except TimeoutError:
            line["hang"] = traceback.format_exc()
        except Exception as error:  # noqa: BLE001 - the verdict reports it
            if not (opened.closed and isinstance(error, ValueError) and "closed" in str(error)):
                line["error"] = traceback.format_exc()
        self._engine.log({**line, "probe": probe, "at": time.time()})
        return line.get("tiers", {})

    def _serve(self, shard, tokens, line, around_restore):
        page_bytes = self.model.page_bytes
        blocks = self.dice.sample(range(self.model.client_blocks), len(tokens) // BLOCK_TOKENS)
        table = [self._first + block for block in blocks]
        pages = [
            (layer, slice(block * page_bytes, (block + 1) * page_bytes), place)
            for place, block in enumerate(blocks)
            for layer in range(LAYERS)
        ]
        for layer, span, _ in pages:  # Or an earlier request's bytes might pass for a restore.
            self._memory[layer][span] = self._image[layer][span] = b"\xa5" * page_bytes
        restored = 0
        with self._timed(line, "lookup"):
            found = shard.lookup(tokens)
        if found:
            with self._timed(line, "restore"):
                with around_restore():
                    restoring = shard.restore(tokens[:found], table)
                result = restoring.result(HUNG_S)
            restored = result.tokens
            line["tiers"], line["failure"] = dict(result.tokens_by_tier), result.failure
        for layer, span, place in pages:
            prefix = repr((page_bytes, layer, tokens[: (place + 1) * BLOCK_TOKENS])).encode()
            self._image[layer][span] = kv = hashlib.shake_128(prefix).digest(page_bytes)
            if place * BLOCK_TOKENS < restored:
                line["checked_bytes"] += page_bytes
                line["page_bytes"] = page_bytes
            else:
                self._memory[layer][span] = kv
        self._compare(line)
        if restored < len(tokens):
            with self._timed(line, "store"):
                shard.store(tokens, table).result(HUNG_S)

    def _compare(self, line):
        """All of its blocks, so that a stray or a late write shows too."""
        for memory, image in zip(self._memory, self._image, strict=True):
            if image != (actual := bytes(memory)):
                line["wrong_bytes"] += sum(got != want for got, want in zip(actual, image, strict=True))
                memory[:] = image

    @contextlib.contextmanager
    def _timed(self, line, name):
        began = self._engine.clock.now()
        yield
        line[name] = round(self._engine.clock.now() - began, 3)
