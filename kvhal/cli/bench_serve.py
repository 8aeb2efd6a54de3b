"""`kvhal bench serve`."""

import argparse

from rich.table import Table

from kvhal.admin.verify.verifier import TAIL_TOKENS
from kvhal.bench.plot import Panel
from kvhal.bench.serve import Report, Result, measure_server
from kvhal.bench.timing import Spread
from kvhal.cli.bench import count
from kvhal.cli.terminal import View, flag
from kvhal.cli.verify import add_server_arguments, open_verifier
from kvhal.config import values
from kvhal.config.wording import one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reset = "empty vLLM's own prefix cache in each round, for all its users, to get past it"
    add_server_arguments(parser, "an idle server", "time the hits here, on what the first stored", reset)
    parser.add_argument(
        "--tokens",
        type=flag(values.token_count),
        action="append",
        help=f"a prefix to restore, best in whole chunks; the prompt has {TAIL_TOKENS} more. "
        "May be repeated (default: about 2048)",
    )
    parser.add_argument("--rounds", type=count, default=5, help="timed prompts of each length (default: 5)")


def measure(arguments: argparse.Namespace) -> Report:
    with open_verifier(arguments) as verifier:
        return measure_server(verifier, arguments.tokens or [], arguments.rounds)


def view(report: Report) -> View:
    if not report.results:
        return
    yield report.model
    yield f"time to first token in ms; median (lowest-highest) of {report.rounds} rounds"
    table = Table("restored tokens", "first token", "ms")
    for result in report.results:
        for name, spread in _timings(result).items():
            table.add_row(str(result.restored_tokens), name, f"{spread:.1f}")
        if above := result.above_own_hit_ms:
            table.add_row(str(result.restored_tokens), "above vLLM's own hit", f"{above:.1f}")
        table.add_section()
    yield table


def chart(report: Report) -> tuple[str, list[Panel]]:
    panels = [Panel(f"{result.restored_tokens} tokens", "ms", _timings(result)) for result in report.results]
    return f"Time to first token: {one_line(report.model)}", panels


def _timings(result: Result) -> dict[str, Spread]:
    timings = {"cold": result.cold_ms, one_line(f"kvhal, from {' and '.join(result.tiers)}"): result.hit_ms}
    return timings | ({"vLLM's own hit": result.own_hit_ms} if result.own_hit_ms else {})
