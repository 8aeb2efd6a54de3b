"""A client's connection to the sidecar, and the visits that it makes over one."""

import contextlib
import dataclasses
import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from kvhal.engine.mover import Copying, Mover, Placed
from kvhal.engine.transfer import Job
from kvhal.engine.visit import Fetched, Place, Reserved, UnreachableError, Visit
from kvhal.format.space import KeySpace
from kvhal.hal import DeviceError, Direction, Event, EventHandle, Stream
from kvhal.sidecar import protocol as p
from kvhal.sidecar.wire import ProtocolError, Wire

Expected = TypeVar("Expected", bound=p.Message)


class Link:
    """Every method may raise `OSError`, after which only `close` is of use."""

    def __init__(self, path: Path, timeout_s: float, hello: p.Hello | None = None) -> None:
        self.timeout_s = timeout_s
        self.pool_descriptors: list[int] = []
        self._wire = Wire(socket.socket(socket.AF_UNIX), msgspec.msgpack.Decoder(p.Reply))
        try:
            self._wire.socket.settimeout(timeout_s)
            self._wire.socket.connect(str(path))
            with contextlib.suppress(BrokenPipeError):  # A refusal may be waiting, with its reason.
                self.send(hello or p.Hello(p.VERSION))
            self.welcome = self.expect(p.Welcome, self._wire.receive(timeout_s, self.pool_descriptors))
            if hello is not None and hello.wants_pool and not self.pool_descriptors:
                raise ProtocolError("its pool did not arrive; this process may be at its ulimit -n")
        except BaseException:
            self.close()
            raise

    def send(self, request: p.Message) -> None:
        self._wire.send(request, self.timeout_s)

    def receive(self, timeout_s: float | None) -> p.Message:
        reply: p.Message = self._wire.receive(timeout_s)
        return reply

    def ask(self, request: p.Message, expected: type[Expected]) -> Expected:
        self.send(request)
        return self.expect(expected, self.receive(self.timeout_s), request)

    @staticmethod
    def expect(expected: type[Expected], reply: p.Message, request: p.Message | None = None) -> Expected:
        if isinstance(reply, p.Refusal):
            raise ProtocolError(reply.reason)
        if not (isinstance(reply, expected) and _answers(request, reply)):
            raise ProtocolError(f"an unexpected reply, {str(reply)[:200]}")
        return reply

    def has_news(self, timeout_s: float) -> bool:
        """Whether a reply, or the end of the connection, has arrived."""
        poll = select.poll()
        poll.register(self._wire.socket, select.POLLIN)
        return bool(poll.poll(timeout_s * 1000))

    def hang_up(self) -> None:
        """Unlike `close`, safe while another thread uses the link."""
        with contextlib.suppress(OSError):
            self._wire.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._wire.socket.close()
        while self.pool_descriptors:
            os.close(self.pool_descriptors.pop())


def _answers(request: p.Message | None, reply: p.Message) -> bool:
    """Callers loop until all that they asked is answered, so a reply that does not fit could hold them."""
    match request, reply:
        case p.Locate(keys), p.Located(tiers):
            return len(tiers) == len(keys)
        case p.Lease(places), p.Offsets(offsets):
            return len(offsets) == len(places)
        case p.Reserve(places), p.Offsets(offsets):
            return len(offsets) <= len(places)
        case p.Publish(places, wait_s), p.Done(count):
            return (len(places) if wait_s is None else 0) <= count <= len(places)
        case _, p.Arrived(outcome=outcome):
            return bool(outcome)
    return True


def close_all(idle: list[Link]) -> None:
    """Safe while other threads take links from the list."""
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().close()


class RemoteVisit(Visit):
    """A link that fails stays open until `close`: its leases must outlast the copies that rely on them."""

    def __init__(
        self, link: Link, spaces: Sequence[KeySpace], job: Job, on_failure: Callable[[OSError], object]
    ) -> None:
        self.pool_bytes = link.welcome.pool_bytes
        self.link = link
        self.failure: str | None = None
        self._on_failure = on_failure
        fields = [p.SpaceFields(*dataclasses.astuple(space)) for space in spaces]
        self._tell(p.Begin(fields, list(job.hashes), job.stamp_ns))

    def lease(self, places: Sequence[Place]) -> list[int | None]:
        return self._ask(p.Lease(list(places)), p.Offsets).offsets

    def fetch(self, place: Place, wait_s: float) -> bool:
        return bool(self._ask(p.Fetch(place, self.shortened(wait_s)), p.Done).count)

    def await_fetch(self, place: Place, timeout_s: float) -> Fetched:
        arrived = self._ask(p.AwaitFetch(place, self.shortened(timeout_s)), p.Arrived)
        return Fetched(arrived.offset, arrived.outcome)

    def reserve(self, places: Sequence[Place], most_bytes: int, wait_s: float) -> Reserved:
        reply = self._ask(p.Reserve(list(places), most_bytes, self.shortened(wait_s)), p.Offsets)
        return Reserved(reply.offsets, reply.lack)

    def publish(self, places: Sequence[Place], wait_s: float | None) -> int:
        return self._ask(p.Publish(list(places), wait_s and self.shortened(wait_s)), p.Done).count

    def release(self, places: Sequence[Place]) -> None:
        self._tell(p.Release(list(places)))

    def close(self) -> None:
        self._tell(p.End())

    def shortened(self, wait_s: float) -> float:
        return min(wait_s, self.link.timeout_s * p.WAIT_SHARE)

    def exchange(self, request: p.Message, timeout_s: float | None) -> p.Message:
        self._tell(request)
        if self.failure is None:
            try:
                return self.link.receive(timeout_s)
            except OSError as error:
                self._note(error)
        raise UnreachableError(self.failure)

    def _ask(self, request: p.Message, expected: type[Expected]) -> Expected:
        reply = self.exchange(request, self.link.timeout_s)
        try:
            return self.link.expect(expected, reply, request)
        except ProtocolError as error:
            self._note(error)
            raise UnreachableError(self.failure) from None

    def _tell(self, request: p.Message) -> None:
        if self.failure is None:
            try:
                self.link.send(request)
            except OSError as error:
                self._note(error)

    def _note(self, error: OSError) -> None:
        self.failure = failure_of(error)
        self._on_failure(error)


def failure_of(error: OSError) -> str:
    return "timeout" if isinstance(error, TimeoutError) else "tier_error"


@dataclasses.dataclass
class RemoteMover(Mover):
    """The sidecar copies."""

    visit: RemoteVisit
    share: str
    stream: Stream
    after: Event
    signal: Event
    signal_handle: EventHandle

    def copy(self, direction: Direction, records: Sequence[Placed]) -> Copying:
        self.stream.wait(self.after)
        self.stream.record(self.signal)
        timeout_s, to_device = self.visit.link.timeout_s, direction is Direction.TO_DEVICE
        request = p.Copy(
            *(self.share, self.signal_handle, to_device, records[0].move.group),
            chunks=[placed.move.chunk for placed in records],
            block_ids=[block for placed in records for block in placed.move.block_ids],
            wait_s=self.visit.shortened(timeout_s),
        )
        # A stalled sidecar may write to the blocks whenever it resumes, so a load waits until it answers or
        # is dead. A store may give up: what the sidecar then reads from reused blocks is never published.
        try:
            return _Answered(self.visit.exchange(request, None if to_device else timeout_s))
        except UnreachableError:
            if to_device:
                time.sleep(p.DEAD_WRITER_S)
            raise


@dataclasses.dataclass
class _Answered(Copying):
    reply: p.Message

    def ended(self) -> bool:
        return True

    def finish(self) -> str:
        if not isinstance(self.reply, p.Copied):
            raise DeviceError(f"the sidecar did not copy: {getattr(self.reply, 'reason', self.reply)}")
        return self.reply.kernel
