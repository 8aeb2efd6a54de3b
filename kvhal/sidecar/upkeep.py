"""Carries out an operator's requests, in the sidecar or, where there is none, in the command itself."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple, TypeVar

from kvhal.admin.inventory import Holding, Progress, clear_tier, list_tier, watched
from kvhal.admin.namespaces import namespaces_in, spaces_of
from kvhal.config import Settings
from kvhal.format.record import KEY_BYTES
from kvhal.sidecar.control import (
    Clear,
    Cleared,
    Level,
    Message,
    Survey,
    Surveyed,
    TierCleared,
    TierState,
    Working,
    sendable,
)
from kvhal.tiers.guard import GuardedTier
from kvhal.workers import Workers

Result = TypeVar("Result")

_ANSWER_S = 0.25
_MOST_NAMESPACES = 1000  # Each may take a header's 4 KiB of a message.
# Not every tier reports its deletions, so a clear may be silent for this many times its listing.
_CLEAR_TO_LISTING = 10


class Job:
    """One request under way, on a thread of its own."""

    def __init__(self, upkeep: "Upkeep", request: Survey | Clear) -> None:
        self._progress = Progress()
        self._stoppable = isinstance(request, Survey)
        self._stopped = False
        with contextlib.closing(Workers("kvhal-upkeep", 1)) as thread:
            self._reply: Future[Message] = thread.submit(
                lambda: (
                    upkeep.survey(request, self)
                    if isinstance(request, Survey)
                    else upkeep.clear(request, self)
                )
            )

    def poll(self) -> Message:
        """The reply or, after a short wait for it, `Working`."""
        if wait([self._reply], _ANSWER_S).done:
            return self._reply.result()
        return Working(self._progress.step, self._progress.records)

    def run(self, step: str, work: Callable[[Progress], Result], patience_s: float) -> Result:
        self._progress = progress = Progress(step)
        progress.stopped = self._stopped
        return watched(partial(work, progress), progress, patience_s)

    def abandon(self) -> None:
        self._stopped = self._stoppable
        self._progress.stopped |= self._stopped


class Found(NamedTuple):
    state: TierState
    spaces: dict[bytes, Holding]
    seconds: float = 0


class Upkeep:
    """Of the tiers below memory. It never prepares one, so it creates, resizes and evicts nothing."""

    def __init__(self, settings: Settings, tiers: Sequence[GuardedTier]) -> None:
        self._settings = settings
        self._tiers = {tier.name: tier for tier in tiers}

    def survey(self, request: Survey, job: Job) -> Surveyed:
        found = self._look(job, check=request.check)
        namespaces = namespaces_in({one.state.name: one.spaces for one in found})
        shown = namespaces[:_MOST_NAMESPACES]
        return Surveyed([one.state for one in found], shown, len(namespaces) - len(shown))

    def clear(self, request: Clear, job: Job) -> Cleared:
        found, spaces = self._look(job, check=False), None
        if request.model is not None:
            spaces = spaces_of(request.model, {one.state.name: one.spaces for one in found})
        return Cleared(self._clear([one for one in found if one.state.level in request.levels], spaces, job))

    def _look(self, job: Job, *, check: bool) -> list[Found]:
        return [self._look_at(tier, job, check) for tier in self._tiers.values()]

    def _look_at(self, tier: GuardedTier, job: Job, check: bool) -> Found:
        settings, started = self._settings, time.monotonic()
        level: Level = "disk" if tier.name == "disk" else "remote"
        place = ", ".join(map(str, settings.disk_path)) if level == "disk" else settings.remote_url
        limit_bytes, check = (settings.disk_size, check) if level == "disk" else (None, False)
        state = TierState(tier.name, level, sendable(place), limit_bytes=limit_bytes)
        step, spaces = f"{'checking' if check else 'listing'} the {tier.name} tier", {}
        try:
            with contextlib.suppress(NotImplementedError):
                listing = job.run(step, partial(list_tier, tier.tier, check=check), settings.timeout)
                spaces = listing.spaces
                state.records = sum(holding.records for holding in spaces.values())
                state.used_bytes = sum(holding.size_bytes for holding in spaces.values())
                if check:
                    state.damaged_records, state.damaged_keys = listing.damaged_records, listing.damaged_keys
            job.run(step, lambda _: self._require_reachable(tier), settings.timeout)
        except Exception as error:  # noqa: BLE001 - a tier may raise anything
            state.problem = _cause(error)
        return Found(state, spaces, time.monotonic() - started)

    def _require_reachable(self, tier: GuardedTier) -> None:
        """An empty list proves nothing: a mistyped folder gives one too."""
        tier.tier.contains([bytes(KEY_BYTES)])
        for folder in self._settings.disk_path if tier.name == "disk" else ():
            if not folder.is_dir():
                raise FileNotFoundError(f"there is no folder {folder}; check disk_path")

    def _clear(
        self, chosen: Sequence[Found], spaces: Collection[bytes] | None, job: Job
    ) -> list[TierCleared]:
        return [self._clear_tier(one, spaces, job) for one in chosen]

    def _clear_tier(self, found: Found, spaces: Collection[bytes] | None, job: Job) -> TierCleared:
        state, tier = found.state, self._tiers[found.state.name]
        cleared, step = TierCleared(state.name, state.level, state.place), f"clearing the {state.name} tier"
        if state.records is None and state.problem is not None:
            cleared.problem = state.problem
            return cleared
        try:
            self._await_writes(tier, job)
            patience_s = self._settings.timeout + _CLEAR_TO_LISTING * found.seconds
            cleared.deleted_records = job.run(step, partial(clear_tier, tier.tier, spaces), patience_s)
            job.run(step, lambda _: self._require_reachable(tier), self._settings.timeout)
        except Exception as error:  # noqa: BLE001 - a tier may raise anything
            cleared.problem = _cause(error)
        else:
            if spaces is not None and state.records is None:
                cleared.problem = (
                    "it cannot be listed, so only what the other tiers know of the model is gone from it; "
                    "clear it without --model"
                )
        return cleared

    def _await_writes(self, tier: GuardedTier, job: Job) -> None:
        """Those that are queued now. A command has none of its own."""


def _cause(error: Exception) -> str:
    remedy = "; run this as the user who runs the engines" if isinstance(error, PermissionError) else ""
    return sendable(str(error) or type(error).__name__)[:1000] + remedy
