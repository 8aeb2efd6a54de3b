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
from kvhal.sidecar.wire import Lifeline, ProtocolError, Wire, is_own_user
from kvhal.store.interface import WAIT_S

Expected = TypeVar("Expected", bound=p.Message)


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
        self.pool_descriptors: list[int] = []
        self.wire = Wire(close_in_children(socket.socket(socket.AF_UNIX)), msgspec.msgpack.Decoder(p.Reply))
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.wire.socket)
            ours, theirs = map(close_in_children, socket.socketpair())
            self.lifeline = Lifeline(ours)
            undo.callback(self.close)
            with theirs:
                self.wire.socket.settimeout(timeout_s)
                self.wire.socket.connect(address)
                if address.startswith("\0") and not is_own_user(self.wire.socket):
                    raise PermissionError("another user listens there")
                with contextlib.suppress(BrokenPipeError):  # A refusal may be waiting, with its reason.
                    self.wire.send(hello or p.Hello(p.VERSION), timeout_s, [theirs.fileno()])
            self.welcome = self.receive(p.Welcome, timeout_s, self.pool_descriptors)
            if hello is not None and hello.wants_pool and not self.pool_descriptors:
                raise ProtocolError("its pool did not arrive; this process may be at its ulimit -n")
            undo.pop_all()

    def send(self, request: p.Message) -> None:
        self.wire.send(request, self.timeout_s)

    def receive(
        self, expected: type[Expected], timeout_s: float, descriptors: list[int] | None = None
    ) -> Expected:
        deadline = time.monotonic() + timeout_s
        while not self.wire.has_news(WAIT_S):
            if self.stalled() or time.monotonic() >= deadline:
                raise TimeoutError("it does not answer")
        reply = self.wire.receive(self.timeout_s, descriptors)
        if isinstance(reply, p.Refusal):
            same = reply.version == p.VERSION
            raise ProtocolError(reply.reason if same else p.version_mismatch(p.VERSION, reply.version))
        if not isinstance(reply, expected):
            raise ProtocolError(f"an unexpected reply, {str(reply)[:200]}")
        return reply

    def ask(self, request: p.Message, expected: type[Expected], timeout_s: float | None = None) -> Expected:
        self.send(request)
        return self.receive(expected, timeout_s or self.timeout_s)

    def hang_up(self) -> None:
        """Unlike `close`, it lets go of nothing, and is safe while another thread uses the connection."""
        with contextlib.suppress(OSError):
            self.wire.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Call it only when no copy uses a slot that this connection has leased."""
        self.wire.socket.close()
        self.lifeline.let_go()
        while self.pool_descriptors:
            os.close(self.pool_descriptors.pop())
