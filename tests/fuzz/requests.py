"""The sidecar's side of the protocol as a fuzz target: an input is all that one client sends.

Handles are opened on a simulated device, which knows one memory of its own and nothing of other processes.
"""

import contextlib
import itertools
import os
import socket
import threading
import types
from concurrent.futures import CancelledError
from unittest import mock

import msgspec

from kvhal import workers
from kvhal.config import Settings
from kvhal.engine.storage import Storage
from kvhal.format import record
from kvhal.hal import Capability, DeviceError, EventHandle, MemoryHandle, State
from kvhal.sidecar import protocol as p
from kvhal.sidecar import session, shares
from kvhal.sidecar.server import serve_connection
from kvhal.sidecar.wire import Wire
from kvhal.stats import Stats
from kvhal.tiers.guard import GuardedTier
from kvhal_backends.sim import SimDevice
from tests.fuzz.conversations import POOL_BYTES, record_conversations, stream_of
from tests.fuzz.records import DictTier

WAIT_S = 60
_SHARED_BYTES = 16 << 10


class LoneDevice(SimDevice):
    def capability(self, feature):
        return Capability(State.WORKS)

    def _open_memory(self, handle):
        if handle.size_bytes != _SHARED_BYTES:
            raise DeviceError("there is no such memory")
        return self.allocate(_SHARED_BYTES)

    def _open_event(self, handle):
        if handle.token != {"event": 1}:
            raise DeviceError("there is no such event")
        return self.create_event()


class AnsweredWire(Wire):
    """Reads each reply at the client's end, which shows that it is one and keeps the socket from filling."""

    def __init__(self, connection, client):
        super().__init__(connection, msgspec.msgpack.Decoder(p.Request))
        self._client = Wire(client, msgspec.msgpack.Decoder(p.Reply))
        self.replies = []

    def send(self, *arguments):
        super().send(*arguments)
        self.replies.append(self._client.receive(WAIT_S))


class Requests:
    def __init__(self, stack):
        self.heard = {name: requests for name, (requests, _) in record_conversations().items()}
        self._begin = self.heard["store"][1]
        self._records = dict(self._sealed(link) for link in self._begin.hashes[2:])
        self._records[list(self._records)[-1]] = bytes(8192)
        self._pool = os.memfd_create("pool")
        stack.callback(os.close, self._pool)
        os.ftruncate(self._pool, POOL_BYTES)
        self._memory = memoryview(bytearray(POOL_BYTES))
        self._opener, self._device = shares.Opener(self._pool, "torch"), LoneDevice()
        self._escaped = []
        complete = workers._complete

        def complete_and_look(job, future):
            complete(job, future)
            error = None if future.cancelled() else future.exception()
            if error and not isinstance(error, CancelledError):  # That ends a survey whose client has gone.
                self._escaped.append(error)

        for owner, name, value in (
            (shares, "_device_of", lambda _handle: self._device),
            (session, "secrets", types.SimpleNamespace(token_hex=lambda _size: next(self._names))),
            (p, "DEAD_WRITER_S", 0),
            (workers, "_complete", complete_and_look),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))

    def seeds(self):
        device, block_bytes = ("sim", self._device.info.identity), self._begin.spaces[0].block_bytes
        pages = [
            p.PagesFields(0, half * 8192, 16, block_bytes // 2, block_bytes // 4, 2, 128) for half in (0, 1)
        ]
        share = p.Share([MemoryHandle(*device, _SHARED_BYTES, {})], [pages])
        after, places = EventHandle(*device, {"event": 1}), [(0, 0), (0, 1)]
        engine = p.Hello(p.VERSION, "engine", True)
        copying = [
            *(engine, share, self._begin, p.Reserve(places, 1 << 20, 0)),
            *(p.Copy("name", after, False, 0, [0, 1], list(range(8)), 1), p.Publish(places, None)),
            *(p.Lease(places), p.Copy("name", after, True, 0, [1], [3, 2, -1, 9], 1), p.End()),
        ]
        control = [engine, p.Ping({"stored_tokens": 16}), p.Flush(), p.Ping({})]
        upkeep = [engine, p.Ping({"stored_tokens": 16}), *self.heard["store"][1:], self._begin, p.End()]
        upkeep += [p.Survey(), p.Clear(["memory"], "model"), p.Clear(["memory", "disk", "remote"]), p.Await()]
        conversations = (*self.heard.values(), copying, copying[:4], control, upkeep)
        return [stream_of(messages) for messages in conversations]

    def run(self, data):
        """Returns the replies."""
        self._names = itertools.chain(["run", "name"], map(str, itertools.count()))
        tier = GuardedTier(DictTier(self._records), WAIT_S, stats := Stats())
        storage = Storage(self._memory, [tier], stats)
        common = session.Common(Settings(timeout=0.02), storage, self._opener)
        client, server = socket.socketpair()
        with client, server, contextlib.closing(tier):
            client.sendall(data)
            client.shutdown(socket.SHUT_WR)
            serve_connection(wire := AnsweredWire(server, client), common, self._pool)
            for thread in threading.enumerate():
                releases = isinstance(thread, threading.Timer) and thread.function is session._release
                if releases or thread.name.startswith("kvhal-upkeep"):
                    thread.join()
            assert tier.readers.drain(WAIT_S)
            assert tier.verifiers.drain(WAIT_S)
            assert storage.flush(WAIT_S)
        assert not self._escaped, self._escaped
        assert (storage.pool.leased_bytes, common.engines, common.shares) == (0, {}, {})
        assert storage.pool.used_bytes == sum(storage.pool.records().values())
        return wire.replies

    def _sealed(self, link):
        space = self._begin.spaces[0]
        payload_bytes = space.chunk_tokens // space.block_tokens * space.block_bytes
        data = bytearray(record.record_bytes(payload_bytes))
        record.seal(memoryview(data), space.digest + link, payload_bytes, space.description)
        return space.digest + link, bytes(data)
