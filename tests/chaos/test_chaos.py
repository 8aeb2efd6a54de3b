"""A short chaos run, and one on a product with planted defects. docs/reliability.md has the method."""

import contextlib
import json
import subprocess
import sys

import pytest

from tests.chaos import faults
from tests.chaos.verdict import MOST_GROWTH
from tests.chaos.world import TIERS

STRIKES = ("attaches", "closes under load", "cut connections", "forks", "late copies", "refused threads")


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    """Both runs mostly sleep, so they start together."""
    folder, runs = tmp_path_factory.mktemp("chaos"), {}
    with contextlib.ExitStack() as stack:
        for name, flags in (("sound", []), ("sabotaged", ["--sabotaged"])):
            command = [sys.executable, "-m", "tests.chaos.run", folder / name, *flags]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
            runs[name] = stack.enter_context(process)
            stack.callback(runs[name].kill)

        def report(name):
            output = runs[name].communicate()[0]
            assert output, f"the run did not end properly; its logs are in {folder / name}"
            return runs[name].returncode, json.loads(output)

        yield report


def test_every_promise_holds_through_each_fault(report_of):
    status, report = report_of("sound")
    assert (report["broken"], status) == ({}, 0)
    assert set(report["faults"]) == {fault.__name__ for fault in faults.ALL}
    assert set(report["restored_tokens"]) == set(TIERS)
    assert {"corrupt", "tier_error"} <= set(report["short_restores"])
    assert all(report["strikes"].get(name) for name in STRIKES), report["strikes"]
    assert {name.split()[0] for name in report["usage"]} >= {"sidecar", "worker", "server", "own"}


def test_every_check_finds_the_defect_planted_for_it(report_of):
    status, report = report_of("sabotaged")
    checks = {"wrong_bytes", "hits", "failed_requests", "hangs", "tracebacks", "waits", "recovery"}
    checks |= {"expectations", "leases", *MOST_GROWTH}
    assert (set(report["broken"]), status) == (checks, 1)
