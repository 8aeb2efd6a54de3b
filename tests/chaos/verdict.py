"""Turns what a chaos run saw into figures, and into the promises that were broken."""

import json
import statistics
from collections import Counter, defaultdict
from itertools import combinations

from tests.chaos import machine
from tests.chaos.client import LARGE, SMALL, USUAL
from tests.chaos.engine import TIMEOUT_S
from tests.chaos.world import MODES, TIERS, slowest

ALLOWANCE_S = 1.0
"""Beyond the time-out: for a woken thread to get a core, and for the work before and after the wait."""
RECOVERY_S = 5.0
MOST_GROWTH = {"memory_mib": 8, "descriptors": 10, "threads": 10}
# Connections and threads are made when first needed, and a short run ends before all of them are.
_SHORT_RUN_EPISODES, _SHORT_RUN_SLACK = 50, 4
_CALLS = ("lookup", "restore", "store")


def figures_of(world, episodes, samples, leased_bytes, logs):
    with open(world.requests_file) as file:
        lines = [json.loads(line) for line in file]
    traffic = [line for line in lines if not line["probe"]]
    recoveries = defaultdict(list)
    for episode in episodes:
        for fault in episode["faults"]:
            recoveries[fault].append(episode["time_to_hit"])
    return {
        "requests": len(traffic),
        "checked_bytes": sum(line.get("checked_bytes", 0) for line in lines),
        "hits": Counter(_kind(line["mode"], line["page_bytes"]) for line in traffic if "page_bytes" in line),
        "wrong_bytes": sum(line.get("wrong_bytes", 0) for line in lines),
        "failed_requests": Counter(line["error"] for line in lines if "error" in line),
        "hangs": Counter(line["hang"] for line in lines if "hang" in line),
        "tracebacks": sum(log.read_text().count("Traceback") for log in logs),
        "restored_tokens": sum((Counter(line.get("tiers", {})) for line in traffic), Counter()),
        "short_restores": Counter(line["failure"] for line in lines if line.get("failure")),
        "longest_wait_s": {
            mode: {call: max(line.get(call, 0) for line in lines if line["mode"] == mode) for call in _CALLS}
            for mode in MODES
        },
        "episodes": len(episodes),
        "faults": {fault: len(times) for fault, times in recoveries.items()},
        "overlapping_pairs": len({pair for one in episodes for pair in combinations(one["faults"], 2)}),
        "strikes": {**world.strikes, "refused threads": machine.state.refused_threads},
        "met_expectations": world.met,
        "unmet_expectations": world.unmet,
        "slowest_stop_s": world.slowest_stop_s,
        "slowest_recovery_s": {
            fault: {tier: slowest([each[tier] for each in times]) for tier in TIERS}
            for fault, times in recoveries.items()
        },
        "usage": {name: _ends(life) for name, life in samples.items() if len(life) > len(episodes) // 3 + 1},
        "leased_bytes_when_idle": leased_bytes,
    }


def broken_promises(figures):
    """For each check that failed, what it saw."""
    waits = {
        f"{mode} {call}": seconds
        for mode in ("worker", "own", "rank")  # In server mode a load waits for a stopped sidecar.
        for call, seconds in figures["longest_wait_s"][mode].items()
    }
    checks = {name: figures[name] for name in ("wrong_bytes", "failed_requests", "hangs", "tracebacks")}
    kinds = (_kind(mode, model.page_bytes) for mode in MODES for model in (SMALL, USUAL, LARGE))
    checks["hits"] = [kind for kind in kinds if not figures["hits"][kind]]
    checks["hits"] += [tier for tier in TIERS if not figures["restored_tokens"][tier]]
    checks["expectations"] = figures["unmet_expectations"]
    checks["leases"] = figures["leased_bytes_when_idle"]
    checks["waits"] = {call: seconds for call, seconds in waits.items() if seconds > TIMEOUT_S + ALLOWANCE_S}
    checks["recovery"] = {
        f"{tier} after {fault}": seconds
        for fault, tiers in figures["slowest_recovery_s"].items()
        for tier, seconds in tiers.items()
        if seconds is None or seconds > RECOVERY_S
    }
    slack = _SHORT_RUN_SLACK if figures["episodes"] < _SHORT_RUN_EPISODES else 1
    for what, most in MOST_GROWTH.items():
        ends = {name: usage[what] for name, usage in figures["usage"].items()}
        checks[what] = {name: pair for name, pair in ends.items() if pair[1] - pair[0] > most * slack}
    return {name: seen for name, seen in checks.items() if seen}


def _kind(mode, page_bytes):
    return f"{mode}, pages of {page_bytes} bytes"


def _ends(life):
    """The medians of a process's first and last quarter of samples."""
    quarter = max(1, len(life) // 4)
    parts = (life[:quarter], life[-quarter:])
    return {
        what: [round(statistics.median(sample[what] for sample in part), 1) for part in parts]
        for what in MOST_GROWTH
    }
