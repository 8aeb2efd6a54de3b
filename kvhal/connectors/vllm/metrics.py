"""kvhal's figures in vLLM's log and on its /metrics."""

import logging
from typing import Any

from prometheus_client import Counter as PrometheusCounter
from prometheus_client import Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvhal.connectors.vllm.meter import is_gauge
from kvhal.stats import METRICS, TIMINGS

log = logging.getLogger(__name__)

PREFIX = "vllm:kvhal_"
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class ConnectorStats(KVConnectorStats):  # type: ignore[misc]
    """`data` is as `Meter.take` gives it."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        merged = dict(self.data)
        for name, value in other.data.items():
            merged[name] = value if name not in merged or is_gauge(name) else merged[name] + value
        return ConnectorStats(data=merged)

    def reduce(self) -> dict[str, float]:
        return {
            f"mean_{name}" if name in TIMINGS else name: round(sum(value) / len(value), 4)
            if name in TIMINGS
            else value
            for name, value in self.data.items()
        }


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
                    (metric.set if is_gauge(name) else metric.inc)(value)
            except Exception:  # This runs in the loop that delivers every answer.
                log.exception("Could not record the metric %s", full_name)
