"""Runs the lanes of ci/lanes.json. It needs only the standard library, as it runs before any set-up."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO

import environments


@dataclass(frozen=True)
class Lane:
    name: str
    about: str
    env: str
    run: list[str]
    quick: bool = False


def run_lane(lane: Lane, extra: list[str], log: IO[str]) -> bool:
    """A lane that cannot be set up fails."""
    with tempfile.TemporaryFile("w+") as setup_log:
        try:
            environments.prepare(lane.env, setup_log)
        except subprocess.CalledProcessError as error:
            setup_log.seek(0)
            print(f"{setup_log.read()[-6000:]}\nCould not set up {lane.env}: {error}", file=log, flush=True)
            return False
    passed = True
    for line in lane.run:
        command = shlex.split(line) + (extra if line.startswith("pytest") else [])
        print(f"$ {shlex.join(command)}", file=log, flush=True)
        variables = environments.variables(lane.env)
        passed &= not subprocess.call(command, cwd=environments.ROOT, env=variables, stdout=log, stderr=log)
    return passed


def report_lane(lane: Lane, extra: list[str], live: bool) -> tuple[bool, float]:
    """Unless `live`, a lane's output is printed whole when it ends, so that lanes do not interleave."""
    print(f"=== {lane.name}: {lane.about}", flush=True)
    started = time.monotonic()
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        passed = run_lane(lane, extra, sys.stdout if live else log)
        log.seek(0)
        print(f"{log.read()}=== {lane.name} {'passed' if passed else 'FAILED'}", flush=True)
    return passed, time.monotonic() - started


def main() -> int:
    entries = json.loads((environments.ROOT / "ci" / "lanes.json").read_text())
    lanes = {entry["name"]: Lane(**entry) for entry in entries}
    parser = argparse.ArgumentParser(
        prog="ci/test",
        usage="ci/test [LANE ...] [--jobs N] [-- PYTEST_ARGUMENT ...]",
        description=f"Runs every lane, or those named. Environments are kept in {environments.HOME} "
        "(CI_ENV_DIR).",
        epilog="lanes:\n"
        + "".join(f"  {lane.name:16}{lane.about}\n" for lane in lanes.values())
        + f"  {'quick':16}{' and '.join(lane.name for lane in lanes.values() if lane.quick)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="LANE")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4), help="lanes at a time")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    arguments, extra = parser.parse_args(words[:split]), words[split + 1 :]
    if unknown := set(arguments.names) - {*lanes, "quick"}:
        parser.error(f"no lane {', '.join(sorted(unknown))}; use {', '.join(lanes)} or quick")
    names = arguments.names or list(lanes)
    chosen = [lane for lane in lanes.values() if lane.name in names or (lane.quick and "quick" in names)]
    jobs = max(1, min(arguments.jobs, len(chosen)))
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(lambda lane: report_lane(lane, extra, live=jobs == 1), chosen))
    for lane, (passed, seconds) in zip(chosen, results, strict=True):
        print(f"{lane.name:16}{'passed' if passed else 'FAILED':8}{seconds:5.0f} s")
    return 0 if all(passed for passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
