"""The client's side of the protocol as a fuzz target: an input is all that a broken sidecar replies.

A real `Cache` makes a look-up, a store and a restore, and an operator a survey and a clear. Each of their
connections is given the input.
"""

import contextlib
import dataclasses
import os
import socket
import tempfile
import threading
from pathlib import Path

import msgspec

from kvhal.cli.target import Target
from kvhal.config import load_settings
from kvhal.hal import open_device
from kvhal.sidecar import protocol as p
from kvhal.sidecar.wire import Wire
from tests.engine.rig import WAIT_S, Rig
from tests.fuzz.conversations import BLOCKS, POOL_BYTES, PROMPT, RUN, record_conversations, stream_of

_MOST_CONNECTIONS = 20


class Replies:
    def __init__(self, stack):
        self._heard = [replies for _, replies in record_conversations().values()]
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "socket"
        self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(path))
        self._listener.listen()
        stack.callback(self._listener.shutdown, socket.SHUT_RDWR)
        self._data, self._connections = b"", []
        threading.Thread(target=self._accept, daemon=True).start()
        self._rig = stack.enter_context(Rig(open_device("cpu"), blocks=BLOCKS, server=path, timeout="60s"))
        self._tables = self._rig.allocate(PROMPT)
        self._operator = Target(load_settings({"server": path, "timeout": "60s"}), lambda _: None)

    def seeds(self):
        return [stream_of(replies) for replies in self._heard]

    def run(self, data):
        """Returns the tokens found, stored and restored, the namespaces seen and the records cleared."""
        self._data, rig = data, self._rig
        rig.memory.copy_(rig.image)
        try:
            found = rig.shard.lookup(PROMPT)
            stored = rig.shard.store(PROMPT, self._tables).result(WAIT_S)
            self._forget_links()
            restored = rig.shard.restore(PROMPT, self._tables).result(WAIT_S)
            namespaces = len(self._operator.survey().namespaces)
            cleared = sum(tier.deleted_records or 0 for tier in self._operator.clear(["memory"], None))
            assert len(self._connections) <= _MOST_CONNECTIONS, "the client asked again and again"
        finally:
            self._forget_links()
            while self._connections:
                self._connections.pop().close()
        assert all(0 <= tokens <= len(PROMPT) for tokens in (found, stored.tokens, restored.tokens))
        assert restored.failure or restored.tokens == len(PROMPT)
        # A sidecar is trusted with the contents of the blocks that were asked for, and of no others.
        assert rig.holds([(PROMPT, self._tables, dataclasses.replace(restored, tokens=0))])
        return found, stored.tokens, restored.tokens, namespaces, cleared

    def _forget_links(self):
        home = self._rig.cache.runtime.home
        for idle in (home._run.idle, home._directory._idle):
            while idle:
                idle.pop().close()

    def _accept(self):
        with contextlib.suppress(OSError):
            threading.Thread(target=_keep_company, args=(self._listener.accept()[0],), daemon=True).start()
            while True:
                connection, _ = self._listener.accept()
                self._connections.append(connection)
                with contextlib.suppress(OSError):
                    connection.sendall(self._data * (len(self._connections) <= _MOST_CONNECTIONS))
                    connection.shutdown(socket.SHUT_WR)


def _keep_company(connection):
    """The engine's lasting connection is served properly, so that the others are used."""
    wire, pool = Wire(connection, msgspec.msgpack.Decoder()), os.memfd_create("pool")
    with connection, open(pool, "wb") as file, contextlib.suppress(OSError):
        file.truncate(POOL_BYTES)
        wire.receive(None)
        wire.send(p.Welcome(RUN, POOL_BYTES), None, [pool])
        while wire.receive(None):
            wire.send(p.Done(), None)
