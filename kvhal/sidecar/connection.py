"""One connection to the sidecar, from a client's side."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from kvhal.forks import close_in_children
from kvhal.sidecar import protocol as p
from kvhal.sidecar import sockets
from kvhal.sidecar.wire import Lifeline, ProtocolError, Wire, is_own_user

Expected = TypeVar("Expected", bound=p.Message)

# The GIL is kept for this long at most, and for at most this share of the time.
_KEPT_S = 0.002
_KEPT_SHARE = 0.2


class VersionError(ProtocolError):
    """The sidecar is of a release with another protocol."""


class Connection:
    """Every method may raise `OSError`, after which only `close` is of use.

    A wait for the sidecar ends after `timeout_s`, or as soon as `stalled` is true. An address that starts
    with a zero byte is in Linux's abstract namespace.
    """

    def __init__(
        self,
        address: str,
        timeout_s: float,
        hello: p.Hello | None = None,
        stalled: Callable[[], bool] = bool,
    ) -> None:
        self.timeout_s, self.stalled = timeout_s, stalled
        self._earned_from = time.monotonic()
        """The time since then has earned the right to keep the GIL, and has not been spent."""
        self.pool_descriptors: list[int] = []
        with contextlib.ExitStack() as undo:
            end = undo.enter_context(close_in_children(socket.socket(socket.AF_UNIX)))
            ours, theirs = map(close_in_children, socket.socketpair())
            self.wire, self.lifeline = Wire(end, msgspec.msgpack.Decoder(p.Reply), stalled), Lifeline(ours)
            undo.callback(self.close)
            with theirs:
                end.connect(address)  # It does not block, even if a stopped sidecar's backlog is full.
                if address.startswith("\0") and not is_own_user(end):
                    raise PermissionError("another user listens there")
                with contextlib.suppress(ConnectionError):  # A refusal may be waiting, with its reason.
                    self.wire.send(hello or p.Hello(p.VERSION), timeout_s, [theirs.fileno()])
            self.welcome = self.receive(p.Welcome, timeout_s, self.pool_descriptors)
            if hello is not None and hello.wants_pool and not self.pool_descriptors:
                raise ProtocolError("its pool did not arrive; this process may be at its ulimit -n")
            undo.pop_all()

    def send(self, request: p.Message) -> None:
        self.wire.send(request, self.timeout_s)

    def receive(
        self, expected: type[Expected], timeout_s: float | None = None, descriptors: list[int] | None = None
    ) -> Expected:
        reply = self.wire.receive(timeout_s or self.timeout_s, descriptors)
        if isinstance(reply, p.Refusal) and reply.version != p.VERSION:
            raise VersionError(p.version_mismatch(p.VERSION, reply.version))
        if isinstance(reply, p.Refusal):
            raise ProtocolError(reply.reason)
        if not isinstance(reply, expected):
            raise ProtocolError(f"an unexpected reply, {str(reply)[:200]}")
        return reply

    def ask(self, request: p.Message, expected: type[Expected], timeout_s: float | None = None) -> Expected:
        self.send(request)
        return self.receive(expected, timeout_s)

    def ask_in_transfer(self, request: p.Message) -> p.Message:
        """Most replies come sooner than a busy thread would give the GIL back, so it is kept for a moment."""
        self.send(request)
        now = time.monotonic()
        self._earned_from = max(self._earned_from, now - _KEPT_S / _KEPT_SHARE)
        sockets.is_readable(self.wire.socket, max(now - self._earned_from, 0) * _KEPT_SHARE)
        self._earned_from += (time.monotonic() - now) / _KEPT_SHARE
        return self.receive(p.Message)

    def close(self) -> None:
        """Call it only when no copy uses a slot that this connection has leased."""
        self.wire.socket.close()
        self.lifeline.let_go()
        while self.pool_descriptors:
            os.close(self.pool_descriptors.pop())
