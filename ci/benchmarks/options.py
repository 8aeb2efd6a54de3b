"""The command line of ci/bench. It needs only the standard library."""

import argparse
from pathlib import Path

HITS = ("memory", "disk", "valkey")
PARTS = (*HITS, "no-reuse", "no-reuse-small", "chats", "step", "local")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="ci/bench",
        description="Measures the table of docs/performance.md. Run it on an idle machine.",
        epilog="It exits with 1 if a hit is not proven or a server fails. A missed target is only reported.",
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--out", type=Path, help="the folder for the table, JSON, plot and logs (build/bench)"
    )
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; use {', '.join(PARTS)}")
    arguments.parts = arguments.parts or PARTS
    arguments.out = (arguments.out or Path(__file__).parents[2] / "build" / "bench").absolute()
    return arguments
