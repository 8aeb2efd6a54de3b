"""What an operator's command works on: a sidecar or, where none answers, the tiers in the settings."""

import contextlib
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from kvhal.config import Settings
from kvhal.sidecar import control as c
from kvhal.sidecar.upkeep import Job, Upkeep
from kvhal.sidecar.wire import ProtocolError, Wire
from kvhal.stats import Stats
from kvhal.tiers.guard import GuardedTier, open_tiers

OnProgress = Callable[[c.Working], object]
Reply = TypeVar("Reply", c.Surveyed, c.Cleared)

SIDECAR = "sidecar"
# The sidecar answers a request that is under way four times a second.
_LEAST_WAIT_S = 2.0


class Target:
    """Each request connects anew. A sidecar that does not answer is reported as a tier with a problem."""

    def __init__(self, settings: Settings, on_progress: OnProgress) -> None:
        self._settings = settings
        self._on_progress = on_progress
        self._tiers: Sequence[GuardedTier] | None = None

    def survey(self, *, check: bool = False) -> c.Surveyed:
        reply, problem = self._ask(c.Survey(check), c.Surveyed)
        if problem is not None:
            reply.tiers.insert(0, c.TierState(SIDECAR, "memory", self._socket, problem=problem))
        return reply

    def clear(self, levels: Sequence[c.Level], model: str | None) -> list[c.TierCleared]:
        reply, problem = self._ask(c.Clear(list(levels), model), c.Cleared)
        if problem is not None:  # Whichever tiers were asked for, it may have writes queued for them.
            reply.tiers.insert(0, c.TierCleared(SIDECAR, "memory", self._socket, problem=problem))
        return reply.tiers

    def close(self) -> None:
        for tier in self._tiers or ():
            tier.close()

    @property
    def _socket(self) -> str:
        return c.sendable(self._settings.server)

    def _ask(self, request: c.Survey | c.Clear, expected: type[Reply]) -> tuple[Reply, str | None]:
        problem = None
        if self._settings.server is not None:
            try:
                return self._ask_sidecar(self._settings.server, request, expected), None
            except OSError as error:
                problem = _explain(error)
        if self._tiers is None:
            self._tiers = open_tiers(self._settings, Stats())
        job = Job(Upkeep(self._settings, self._tiers), request)
        return self._follow(job.poll(), job.poll, expected), problem

    def _ask_sidecar(self, path: Path, request: c.Message, expected: type[Reply]) -> Reply:
        timeout_s = max(self._settings.timeout, _LEAST_WAIT_S)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout_s)
            connection.connect(str(path))
            wire = Wire(connection, msgspec.msgpack.Decoder(c.Welcome | c.Refusal | c.Working | expected))

            def ask(message: c.Message) -> c.Message:
                with contextlib.suppress(BrokenPipeError):  # A refusal may be waiting, with its reason.
                    wire.send(message, timeout_s)
                reply: c.Message = wire.receive(timeout_s)
                if isinstance(reply, c.Refusal):
                    raise ProtocolError(reply.reason)
                return reply

            ask(c.Hello(c.VERSION))
            return self._follow(ask(request), lambda: ask(c.Await()), expected)

    def _follow(self, reply: c.Message, poll: Callable[[], c.Message], expected: type[Reply]) -> Reply:
        while isinstance(reply, c.Working):
            self._on_progress(reply)
            reply = poll()
        if not isinstance(reply, expected):
            raise ProtocolError(f"an unexpected {type(reply).__name__}")
        return reply


def _explain(error: OSError) -> str:
    match error:
        case FileNotFoundError() | ConnectionRefusedError():
            return "no sidecar listens there; start kvhal serve, or check server"
        case PermissionError():
            return "this user may not open the socket; run as the sidecar's user, or one of its --group"
        case TimeoutError() | BlockingIOError():
            return "the sidecar does not answer; resume or restart it"
    return c.sendable(f"the sidecar failed ({error.strerror or error}); see its log")
