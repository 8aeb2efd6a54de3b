"""Joins the figures of the scheduler and of every rank, so that a token counts once."""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kvhal.connectors.vllm.messages import Hello, RankReport
from kvhal.stats import METRICS, Stats

# Every rank counts these for the same tokens, so the scheduler's own count is the one shown.
_COUNTED_ONCE = {"looked_up_tokens", "restored_tokens", "stored_tokens", "dropped_tokens", "failed_restores"}
_MOST_TIMINGS = 10_000


class Meter:
    def __init__(self, gauges: Callable[[], Mapping[str, int]]) -> None:
        """`gauges` gives the scheduler's own; it is called in every step."""
        self.stats = Stats()
        self._gauges = gauges
        self._namespaces: dict[str, int] = {}
        self._private = b""
        self._ranks: dict[int, Counter[str]] = {}
        self._timings: dict[str, list[float]] = {}
        self._own: dict[str, int] = {}
        self._sent: dict[str, int] = {}
        self._ranks_changed = False

    def update(self, report: RankReport) -> None:
        if report.stats is not None:
            self._ranks[report.rank], self._ranks_changed = report.stats, True
        for result in report.saves.values():
            self.time("store", result.seconds)

    def time(self, what: str, seconds: float) -> None:
        if len(timings := self._timings.setdefault(f"{what}_seconds", [])) < _MOST_TIMINGS:
            timings.append(seconds)

    def name_namespace(self, hellos: Iterable[Hello]) -> None:
        """Two engines can share entries only if the digest that opens this name is the same."""
        spaces = [space for hello in hellos for space in hello.spaces.values()]
        digest = hashlib.sha256(b"".join(sorted({space.digest for space in spaces})) + self._private)
        words = json.loads(spaces[0].description)
        parts = [words["model"], "+".join(words["dtypes"]), f"chunks of {words['chunk_tokens']}"]
        parts += [f"namespace {words['namespace']}"] if words["namespace"] else []
        parts += ["private since a reset"] if self._private else []
        # A path may hold bytes that are not text, which vLLM could not send on.
        text = ", ".join(parts).encode(errors="replace").decode()
        name = f"namespace_info.{digest.hexdigest()[:12]} {text}"
        self._namespaces = dict.fromkeys(self._namespaces, 0) | {name: 1}

    def note_reset(self) -> None:
        """Only the first renames the namespace: an engine may reset for ever, and each name is a series."""
        self._private = self._private or secrets.token_bytes(16)

    def totals(self) -> dict[str, int]:
        totals = self._own_figures()
        for counts in self._ranks.values():
            for name, count in counts.items():
                if name.startswith(("tier_healthy", "sidecar_pool_bytes")):
                    totals[name] = min(totals.get(name, count), count)
                elif name.partition(".")[0] not in _COUNTED_ONCE:
                    totals[name] = totals.get(name, 0) + count
        return totals

    def take(self) -> dict[str, Any]:
        """What has changed since the last call: a counter's rise, a gauge's value, or a list of timings."""
        own = self._own_figures()
        if not (self._ranks_changed or self._timings) and own == self._own:
            return {}
        totals, sent = self.totals(), self._sent
        data: dict[str, Any] = {
            name: count if is_gauge(name) else count - sent.get(name, 0)
            for name, count in totals.items()
            if count != sent.get(name)
        }
        data |= self._timings
        self._sent, self._own, self._timings, self._ranks_changed = totals, own, {}, False
        return data

    def _own_figures(self) -> dict[str, int]:
        return {**self.stats.snapshot(), **self._gauges(), **self._namespaces}


def is_gauge(name: str) -> bool:
    metric = METRICS.get(name.partition(".")[0])
    return metric is not None and metric.gauge
