"""What needs vLLM to be seen: the connector's names, its metrics, and the JSON of `kvhal bench sparse`."""

import functools
import pkgutil
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from kvhal.connectors import vllm
from tests.released.models import save_model
from tests.released.shapes import command_facts


def connector_facts():
    yield from (f"kvhal.connectors.vllm.{name}: is in __all__" for name in vllm.__all__)
    if pkgutil.resolve_name(path := "kvhal.connectors.vllm.connector.KVHalConnector") is vllm.KVHalConnector:
        yield f"kvhal.connectors.vllm.KVHalConnector: is also {path}"


def metric_facts():
    made, registry = [], CollectorRegistry()

    def make(kind, **options):
        made.append((kind, options))
        return kind(**options, registry=registry)

    types = {kind: functools.partial(make, kind) for kind in (Counter, Gauge, Histogram)}
    config = SimpleNamespace(kv_transfer_config=None)
    vllm.KVHalConnector.build_prom_metrics(config, types, ["model_name", "engine"], {0: ["tiny", "0"]})
    for kind, options in made:
        yield f"{options['name']}: is a {kind.__name__} by {', '.join(options['labelnames'])}"
        yield from (f"{options['name']}: has a bucket at {limit:g}" for limit in options.get("buckets", ()))


def facts(folder):
    sizes = ["--tokens", "640", "--speed-tokens", "600", "--speed-budget-tokens", "256", "--rounds", "1"]
    bench = command_facts("bench sparse", "--model", save_model(folder), *sizes)
    return [*connector_facts(), *metric_facts(), *bench]
