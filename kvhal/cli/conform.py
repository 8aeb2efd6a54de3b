"""`kvhal conform`: run the conformance suite on one device."""

import argparse
import textwrap
from collections import Counter

import msgspec

from kvhal.config import load_settings
from kvhal.conformance import Outcome, Result, Suite, cases
from kvhal.conformance.suite import hash_cases
from kvhal.hal import State, UnavailableError, kernel_names, load_kernel, open_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", help="the backend to check (default: KVHAL_PLATFORM, or detected)")
    parser.add_argument("--index", type=int, default=0, help="which of its devices (default: 0)")
    parser.add_argument("--kernel", help="the one kernel to check (default: all that are installed)")
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    device = open_device(arguments.platform or load_settings().platform, arguments.index)
    if arguments.kernel is not None:
        # Skipping every check of a kernel that was asked for by name would look like success.
        if arguments.kernel not in (names := kernel_names()):
            raise UnavailableError(f"there is no kernel {arguments.kernel!r}; use one of {', '.join(names)}")
        if (capability := load_kernel(device, arguments.kernel)[1]).state is State.ABSENT:
            raise UnavailableError(
                f"the {arguments.kernel} kernel is absent on {device}: {capability.reason}"
            )
    if not arguments.json:
        print(f"{device}, {device.info.name} (evidence: {device.evidence.value})")
    results: list[Result] = []
    with Suite(device) as suite:
        for case in (*cases(arguments.kernel), *hash_cases(arguments.kernel)):
            results.append(result := suite.run(case))
            if not arguments.json:
                _show(result, repeated=len(results) > 1 and results[-2].reason == result.reason)
    tally = Counter(result.outcome for result in results)
    counts = {outcome.value: tally[outcome] for outcome in Outcome}
    if arguments.json:
        about = {"platform": device.platform, "index": device.index, "evidence": device.evidence}
        print(msgspec.json.encode({**about, "device": device.info, **counts, "results": results}).decode())
    else:
        print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return 1 if tally[Outcome.FAILED] else 0


def _show(result: Result, *, repeated: bool) -> None:
    word = result.outcome.value
    print(f"{word.upper() if result.outcome is Outcome.FAILED else word:8} {result.name}", flush=True)
    if result.reason:
        reason = "(the same reason)" if repeated else result.reason
        print(textwrap.indent(textwrap.fill(reason, 69), " " * 11))
