"""What an operator's command works on: a sidecar or, where none answers, the tiers in the settings."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from kvhal.admin import messages as c
from kvhal.admin.tiers import TierAdmin
from kvhal.config import Settings
from kvhal.sidecar.connection import Connection, VersionError
from kvhal.sidecar.wire import ProtocolError
from kvhal.tiers.registry import configured_tiers
from kvhal.tiers.tier import Tier

Request = TypeVar("Request", c.Survey, c.Clear)
Reply = TypeVar("Reply", c.Surveyed, c.Cleared)

SIDECAR = "sidecar"
# The sidecar reports on a request that is under way several times a second.
_LEAST_WAIT_S = 2.0


class Target:
    """Each request connects anew. A sidecar that does not answer is reported as a tier with a problem."""

    def __init__(self, settings: Settings, on_progress: c.OnProgress) -> None:
        self._settings, self._socket = settings, c.sendable(settings.server)
        self._on_progress = on_progress
        self._tiers: Sequence[Tier] | None = None

    def survey(self, *, check: bool = False) -> c.Surveyed:
        reply, problem = self._ask(c.Survey(check), c.Surveyed, TierAdmin.survey)
        if problem is not None:
            reply.tiers.insert(0, c.TierState(SIDECAR, "memory", self._socket, problem=problem))
        return reply

    def clear(self, levels: Sequence[c.Level], model: str | None) -> list[c.TierCleared]:
        reply, problem = self._ask(c.Clear(list(levels), model), c.Cleared, TierAdmin.clear)
        if problem is not None:  # Whichever tiers were asked for, it may have writes queued for them.
            reply.tiers.insert(0, c.TierCleared(SIDECAR, "memory", self._socket, problem=problem))
        return reply.tiers

    def close(self) -> None:
        for tier in self._tiers or ():
            tier.close()

    def _ask(
        self,
        request: Request,
        expected: type[Reply],
        do_here: Callable[[TierAdmin, Request, c.OnProgress], Reply],
    ) -> tuple[Reply, str | None]:
        problem = None
        if self._settings.server is not None:
            try:
                return self._ask_sidecar(request, expected), None
            except OSError as error:
                problem = _explain(error)
        if self._tiers is None:
            self._tiers = configured_tiers(self._settings)
        return do_here(TierAdmin(self._settings, self._tiers), request, self._on_progress), problem

    def _ask_sidecar(self, request: c.Message, expected: type[Reply]) -> Reply:
        timeout_s = max(self._settings.timeout, _LEAST_WAIT_S)
        with contextlib.closing(Connection(str(self._settings.server), timeout_s)) as connection:
            connection.send(request)
            while isinstance(reply := connection.receive(c.Message), c.Working):
                self._on_progress(reply)
        if not isinstance(reply, expected):
            raise ProtocolError(f"an unexpected {type(reply).__name__}")
        return reply


def _explain(error: OSError) -> str:
    match error:
        case VersionError():
            return str(error)
        case FileNotFoundError() | ConnectionRefusedError():
            return "no sidecar listens there; start kvhal serve, or check server"
        case PermissionError():
            return "this user may not open the socket; run as the sidecar's user, or one of its --group"
        case TimeoutError() | BlockingIOError():
            return "the sidecar does not answer; resume or restart it"
    return c.sendable(f"the sidecar failed ({error.strerror or error}); see its log")
