"""The Grafana dashboard's queries, for the tests that hold them to the code and to real pages."""

import json
import re
from pathlib import Path

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
QUERIES = [target["expr"] for target in TARGETS]
QUERIES += [variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
SERIES = re.compile(r"(?:vllm:)?kvhal_\w+")


def grouped_by(query):
    return set(re.findall(r"by \((\w+)\)", query))


def series():
    """Each series that is shown, and the labels that it must have."""
    needs = {}
    for query in QUERIES:
        for name in SERIES.findall(query):
            needs.setdefault(name, set()).update(grouped_by(query))
    return needs
