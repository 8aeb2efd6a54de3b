"""Carries out an operator's requests, in the sidecar or, where there is none, in the command itself."""

import contextlib
import time
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from kvhal.admin import messages as m
from kvhal.admin.inventory import Holding, clear_tier, list_tier, watched
from kvhal.admin.namespaces import namespaces_in, spaces_of
from kvhal.config import Settings
from kvhal.format.record import KEY_BYTES
from kvhal.tiers.tier import Tier

_MOST_NAMESPACES = 1000  # Each may take a header's 4 KiB of a message.
# Not every tier reports its deletions, so a clear may be silent for this many times its listing.
_CLEAR_TO_LISTING = 10


class Found(NamedTuple):
    state: m.TierState
    spaces: dict[bytes, Holding]
    seconds: float = 0


class TierAdmin:
    """Surveys and clears the tiers below memory. It prepares none, so it creates and evicts nothing."""

    def __init__(self, settings: Settings, tiers: Sequence[Tier]) -> None:
        self._settings = settings
        self._tiers = {tier.name: tier for tier in tiers}

    def survey(self, request: m.Survey, report: m.OnProgress) -> m.Surveyed:
        found = self._look(report, check=request.check)
        namespaces = namespaces_in({one.state.name: one.spaces for one in found})
        shown = namespaces[:_MOST_NAMESPACES]
        return m.Surveyed([one.state for one in found], shown, len(namespaces) - len(shown))

    def clear(self, request: m.Clear, report: m.OnProgress) -> m.Cleared:
        found, spaces = self._look(report, check=False), None
        if request.model is not None:
            spaces = spaces_of(request.model, {one.state.name: one.spaces for one in found})
        return m.Cleared(
            self._clear([one for one in found if one.state.level in request.levels], spaces, report)
        )

    def _look(self, report: m.OnProgress, *, check: bool) -> list[Found]:
        return [self._look_at(tier, report, check) for tier in self._tiers.values()]

    def _look_at(self, tier: Tier, report: m.OnProgress, check: bool) -> Found:
        settings, started = self._settings, time.monotonic()
        level: m.Level = "disk" if tier.name == "disk" else "remote"
        place = ", ".join(map(str, settings.disk_path)) if level == "disk" else settings.remote_url
        limit_bytes, check = (settings.disk_size, check) if level == "disk" else (None, False)
        state = m.TierState(tier.name, level, m.sendable(place), limit_bytes=limit_bytes)
        step, spaces = f"{'checking' if check else 'listing'} the {tier.name} tier", {}
        try:
            with contextlib.suppress(NotImplementedError):
                listing = watched(report, step, partial(list_tier, tier, check=check), settings.timeout)
                spaces = listing.spaces
                state.records = sum(holding.records for holding in spaces.values())
                state.used_bytes = sum(holding.size_bytes for holding in spaces.values())
                if check:
                    state.damaged_records, state.damaged_keys = listing.damaged_records, listing.damaged_keys
            watched(report, step, lambda _: self._require_reachable(tier), settings.timeout)
        except Exception as error:  # noqa: BLE001 - a tier may raise anything
            state.problem = _cause(error)
        return Found(state, spaces, time.monotonic() - started)

    def _require_reachable(self, tier: Tier) -> None:
        """An empty list proves nothing: a mistyped folder gives one too."""
        tier.contains([bytes(KEY_BYTES)])
        for folder in self._settings.disk_path if tier.name == "disk" else ():
            if not folder.is_dir():
                raise FileNotFoundError(f"there is no folder {folder}; check disk_path")

    def _clear(
        self, chosen: Sequence[Found], spaces: Collection[bytes] | None, report: m.OnProgress
    ) -> list[m.TierCleared]:
        return [self._clear_tier(one, spaces, report) for one in chosen]

    def _clear_tier(
        self, found: Found, spaces: Collection[bytes] | None, report: m.OnProgress
    ) -> m.TierCleared:
        state, tier = found.state, self._tiers[found.state.name]
        cleared, step = m.TierCleared(state.name, state.level, state.place), f"clearing the {state.name} tier"
        if state.records is None and state.problem is not None:
            cleared.problem = state.problem
            return cleared
        try:
            self._await_writes(tier.name, report)
            patience_s = self._settings.timeout + _CLEAR_TO_LISTING * found.seconds
            cleared.deleted_records = watched(report, step, partial(clear_tier, tier, spaces), patience_s)
            watched(report, step, lambda _: self._require_reachable(tier), self._settings.timeout)
        except Exception as error:  # noqa: BLE001 - a tier may raise anything
            cleared.problem = _cause(error)
        else:
            if spaces is not None and state.records is None:
                cleared.problem = (
                    "it cannot be listed, so only what the other tiers know of the model is gone from it; "
                    "clear it without --model"
                )
        return cleared

    def _await_writes(self, name: str, report: m.OnProgress) -> None:
        """Wait for the writes that are queued for a tier. A command has none of its own."""


def _cause(error: Exception) -> str:
    remedy = "; run this as the user who runs the engines" if isinstance(error, PermissionError) else ""
    return m.sendable(str(error) or type(error).__name__)[:1000] + remedy
