"""`kvhal verify`: whether a running vLLM server stores a prompt and restores it, and if not, why."""

import argparse

from rich.table import Column, Table
from rich.text import Text

from kvhal.admin.verify.verdicts import Outcome
from kvhal.admin.verify.verifier import Report
from kvhal.cli import servers
from kvhal.cli.terminal import JSON_HELP, View, flag, print_report
from kvhal.config import values
from kvhal.config.wording import one_line

_STYLES = {Outcome.PASSED: "green", Outcome.FAILED: "bold red", Outcome.NOT_TESTED: "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reset = "empty vLLM's own prefix cache, for all its users, if that is the only way past it"
    servers.add_arguments(parser, "the server", "a server that should hit what the first stored", reset)
    parser.add_argument(
        "--tokens",
        type=flag(lambda text: values.token_count(values.prompt_tokens(text))),
        help="the prompt's length, such as 8k (default: about 2048)",
    )
    parser.add_argument(
        "--pause", type=flag(values.duration), help="wait this long before asking again, such as 5min"
    )
    parser.add_argument("--json", action="store_true", help=JSON_HELP)


def run(arguments: argparse.Namespace) -> int:
    with servers.open_verifier(arguments, arguments.tokens, arguments.pause or 0) as verifier:
        report = verifier.run()
    print_report(report, _view(report), as_json=arguments.json)
    outcomes = {check.outcome for check in report.checks.values()}
    return 1 if Outcome.FAILED in outcomes else 0 if Outcome.PASSED in outcomes else 2


def _view(report: Report) -> View:
    facts = {"Model": report.model, "Namespace": report.namespace}
    facts["Prompt"] = f"{report.prompt_tokens} new tokens" if report.prompt_tokens else None
    for name, fact in facts.items():
        if fact:
            yield f"{name}: {one_line(fact)}"
    table = Table("check", "outcome", Column("detail", overflow="fold"))
    for name, check in report.checks.items():
        reason = f"{check.reason.value.replace('_', ' ').capitalize()}: " if check.reason else ""
        outcome = Text(check.outcome.value.replace("_", " "), _STYLES[check.outcome])
        table.add_row(name, outcome, Text(one_line(reason + check.detail)))
    if report.cold_seconds and report.hit_seconds:
        cold, hit = report.cold_seconds, report.hit_seconds
        change = f"{cold / hit:.1f} times faster" if cold > hit else "no faster"
        table.add_row(
            "speed", "measured", f"first token in {hit * 1e3:.0f} ms, cold {cold * 1e3:.0f} ms: {change}"
        )
    else:
        table.add_row("speed", Text("not tested", _STYLES[Outcome.NOT_TESTED]), "it takes a hit")
    yield table
    if report.busy:
        yield "Other requests ran meanwhile: they count in the metrics too, and slow the timings."
