"""kvhal's figures in vLLM's log and on its /metrics."""

import hashlib
import json
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from prometheus_client import Counter as PrometheusCounter
from prometheus_client import Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvhal.connectors.vllm.messages import Hello, RankReport
from kvhal.stats import METRICS, TIMINGS, Stats

log = logging.getLogger(__name__)

PREFIX = "vllm:kvhal_"
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
# Every rank counts these for the same tokens, so the scheduler's own count is the one shown.
_COUNTED_ONCE = {"looked_up_tokens", "restored_tokens", "stored_tokens", "dropped_tokens", "failed_restores"}
_MOST_TIMINGS = 10_000


class ConnectorStats(KVConnectorStats):  # type: ignore[misc]
    """`data` maps a name to a counter's rise, a gauge's value, or a list of timings."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        merged = dict(self.data)
        for name, value in other.data.items():
            merged[name] = value if name not in merged or _is_gauge(name) else merged[name] + value
        return ConnectorStats(data=merged)

    def reduce(self) -> dict[str, float]:
        return {
            f"mean_{name}" if name in TIMINGS else name: round(sum(value) / len(value), 4)
            if name in TIMINGS
            else value
            for name, value in self.data.items()
        }


class Meter:
    """Joins the scheduler's counts with those of the ranks."""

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

    def take(self) -> ConnectorStats | None:
        """What has changed since the last call."""
        own = self._own_figures()
        if not (self._ranks_changed or self._timings) and own == self._own:
            return None
        totals, sent = self.totals(), self._sent
        data: dict[str, Any] = {
            name: count if _is_gauge(name) else count - sent.get(name, 0)
            for name, count in totals.items()
            if count != sent.get(name)
        }
        data |= self._timings
        self._sent, self._own, self._timings, self._ranks_changed = totals, own, {}, False
        return ConnectorStats(data=data) if data else None

    def _own_figures(self) -> dict[str, int]:
        return {**self.stats.snapshot(), **self._gauges(), **self._namespaces}


class PrometheusMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(
        self,
        config: Any,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(config, metric_types, labelnames, per_engine_labelvalues)
        self._engine_labels = per_engine_labelvalues
        self._metrics = {
            name: metric_types[Gauge if metric.gauge else PrometheusCounter](
                name=PREFIX + name,
                documentation=metric.meaning,
                labelnames=[*labelnames, metric.label] if metric.label else labelnames,
                **({"multiprocess_mode": "mostrecent"} if metric.gauge else {}),
            )
            for name, metric in METRICS.items()
        } | {
            name: metric_types[Histogram](
                name=PREFIX + name, documentation=meaning, labelnames=labelnames, buckets=_BUCKETS_S
            )
            for name, meaning in TIMINGS.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for full_name, value in transfer_stats_data.items():
            name, *label = full_name.split(".", 1)
            try:
                metric = self._metrics[name].labels(*self._engine_labels[engine_idx], *label)
                if name in TIMINGS:
                    for seconds in value:
                        metric.observe(seconds)
                else:
                    (metric.set if _is_gauge(name) else metric.inc)(value)
            except Exception:  # This runs in the loop that delivers every answer.
                log.exception("Could not record the metric %s", full_name)


def _is_gauge(name: str) -> bool:
    metric = METRICS.get(name.partition(".")[0])
    return metric is not None and metric.gauge
