"""The client's side of the protocol as a fuzz target: an input is all that a broken sidecar replies.

A real `Cache` in each transfer mode makes a store and a restore, one a look-up and the other a share; an
operator makes a survey and a clear. Each of their connections is given the input.
"""

import contextlib
import dataclasses
import os
import socket
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import msgspec

from kvhal import SetupError
from kvhal.cli.target import Target
from kvhal.config import load_settings
from kvhal.hal import open_device
from kvhal.sidecar import protocol as p
from kvhal.sidecar import wire
from tests.engine.rig import WAIT_S, Rig
from tests.fuzz.conversations import (
    BLOCKS,
    POOL_BYTES,
    PROMPT,
    WELCOME,
    LoneDevice,
    record_conversations,
    stream_of,
)

_MOST_CONNECTIONS = 20
_has_news = wire.Wire.has_news


class Believed(NamedTuple):
    """What the calls reported. The first five are tokens."""

    found: int
    stored: int
    restored: int
    stored_by_sidecar: int
    restored_by_sidecar: int
    namespaces: int
    cleared: int


class Replies:
    def __init__(self, stack):
        self.heard = {name: replies for name, (_, replies) in record_conversations().items()}
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "socket"
        self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(path))
        self._listener.listen()
        stack.callback(self._listener.shutdown, socket.SHUT_RDWR)
        stack.enter_context(mock.patch.object(wire, "DEAD_WRITER_S", 0))
        # The whole input is there at once, which on an idle connection would pass for its end.
        stack.enter_context(mock.patch.object(wire.Wire, "has_news", _has_news_if_awaited))
        self._data, self._connections = stream_of(self.heard["share"]), []
        threading.Thread(target=self._accept, daemon=True).start()
        settings = {"server": path, "timeout": "60s"}
        self._worker, self._server = (
            stack.enter_context(Rig(device, blocks=BLOCKS, transfer_mode=mode, **settings))
            for device, mode in ((open_device("cpu"), "worker"), (LoneDevice(), "server"))
        )
        self._tables = self._worker.allocate(PROMPT)
        self._operator = Target(load_settings(settings), lambda _: None)

    def seeds(self):
        return [stream_of(replies) for replies in self.heard.values()]

    def run(self, data):
        self._data = data
        try:
            tokens = [self._call(self._worker.shard.lookup, PROMPT)]
            with contextlib.suppress(SetupError):
                self._call(self._server.cache.executor.delegator._share, self._server.shard._attachment)
            tokens += [*self._store_and_restore(self._worker), *self._store_and_restore(self._server)]
            namespaces = len(self._operator.survey().namespaces)
            cleared = sum(tier.deleted_records or 0 for tier in self._operator.clear(["memory"], None))
            assert len(self._connections) <= _MOST_CONNECTIONS, "the client asked again and again"
        finally:
            while self._connections:
                self._connections.pop().close()
        assert all(0 <= count <= len(PROMPT) for count in tokens)
        return Believed(*tokens, namespaces, cleared)

    def _store_and_restore(self, rig):
        rig.wipe()
        stored = self._call(lambda: rig.shard.store(PROMPT, self._tables).result(WAIT_S))
        restored = self._call(lambda: rig.shard.restore(PROMPT, self._tables).result(WAIT_S))
        assert restored.failure or restored.tokens == len(PROMPT)
        # A sidecar is trusted with the contents of the blocks that were asked for, and of no others.
        assert rig.holds([(PROMPT, self._tables, dataclasses.replace(restored, tokens=0))])
        return stored.tokens, restored.tokens

    def _call(self, function, *arguments):
        """On a new connection, so that it hears the input from its start."""
        for rig in (self._worker, self._server):
            idle = rig.cache.executor.store.instance.idle
            while idle:
                idle.pop().close()
        return function(*arguments)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                end = wire.Wire(connection, msgspec.msgpack.Decoder(p.Request))
                if end.receive(WAIT_S).engine:
                    threading.Thread(target=_keep_company, args=(end,), daemon=True).start()
                    continue
                self._connections.append(connection)
                with contextlib.suppress(OSError):
                    connection.sendall(self._data * (len(self._connections) <= _MOST_CONNECTIONS))
                    connection.shutdown(socket.SHUT_WR)


def _has_news_if_awaited(end, timeout_s):
    return timeout_s > 0 and _has_news(end, timeout_s)


def _keep_company(end):
    """An engine's lasting connection is served properly, so that the others are used."""
    pool = os.memfd_create("pool")
    with end.socket, open(pool, "wb") as file, contextlib.suppress(OSError):
        file.truncate(POOL_BYTES)
        end.send(WELCOME, None, [pool])
        while end.receive(None):
            end.send(p.Done(), None)
