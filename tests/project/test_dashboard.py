"""tests/operator/test_examples.py also finds each series on the real pages of vLLM and a sidecar."""

import ast
import re
from pathlib import Path

import promql_parser
import pytest

from kvhal.stats import METRICS, TIMINGS
from tests.project.dashboard import DASHBOARD, SERIES, TARGETS, grouped_by, series

ROOT = Path(__file__).parents[2]


def exported():
    """Each series and its labels. The connector's module needs vLLM, so it is only read."""
    source = ast.parse((ROOT / "kvhal/connectors/vllm/metrics.py").read_text())
    values = {
        ast.unparse(node.targets[0]): node.value for node in source.body if isinstance(node, ast.Assign)
    }
    prefix = ast.literal_eval(values["PREFIX"])
    own = re.findall(r'MetricFamily\(\s*"(kvhal_\w+)"', (ROOT / "kvhal/sidecar/http.py").read_text())
    return {
        **{f"{prefix}{name}_bucket": {"le"} for name in TIMINGS},
        **{name: set() for name in own},
        **{
            f"{start}{name}{'' if metric.gauge else '_total'}": {metric.label}
            for start in (prefix, "kvhal_")
            for name, metric in METRICS.items()
        },
    }


def test_every_series_and_label_exists():
    known, shown = exported(), series()
    assert shown
    assert [name for name, labels in shown.items() if name not in known or labels - known[name]] == []


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target["legendFormat"])
def test_a_query_is_promql_on_our_series_and_rates_only_counters(target):
    query, selectors = target["expr"], []

    def visit(node):
        if isinstance(node, promql_parser.MatrixSelector):
            selectors.append((node.vector_selector.name, True))
        elif isinstance(node, promql_parser.VectorSelector):
            selectors.append((node.name, False))
        children = [getattr(node, field, None) for field in ("expr", "lhs", "rhs")]
        for child in filter(None, [*children, *getattr(node, "args", [])]):
            visit(child)

    visit(promql_parser.parse(query.replace("$__rate_interval", "1m")))
    assert selectors == [(name, name.endswith(("_total", "_bucket"))) for name in SERIES.findall(query)]
    assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == grouped_by(query) - {"le"}


def test_variables_are_defined_and_panels_do_not_overlap():
    defined = {variable["name"] for variable in DASHBOARD["templating"]["list"]}
    assert set(re.findall(r"\${?([a-z]\w*)", str(DASHBOARD))) == defined
    cells = [
        (box["x"] + x, box["y"] + y)
        for box in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(box["w"])
        for y in range(box["h"])
    ]
    assert len(cells) == len(set(cells))
