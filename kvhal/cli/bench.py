"""`kvhal bench`: measure this machine, or a running server.

Each subject is a module `bench_SUBJECT` here, with `add_arguments(parser)`, `measure(arguments)`, and
`view(report)` and `chart(report)` for what it measured. A report is a struct with `failures`.
"""

import argparse
import importlib
from pathlib import Path

from rich.text import Text

from kvhal.bench import plot
from kvhal.cli.terminal import flag, print_report, whole_number
from kvhal.config import values

SUBJECTS = {
    "kernels": "time each working kernel's gather and scatter beside a contiguous copy",
    "tiers": "time verified restores from the configured tiers beside bare reads",
    "serve": "time the first token of a running vLLM server: cold, and on proven hits",
    "sparse": "measure what sparse attention costs in quality, and gains in decode speed",
}

count, size = whole_number(1, 1024), flag(values.size)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subjects = parser.add_subparsers(required=True, metavar="SUBJECT")
    for name, summary in SUBJECTS.items():
        module = importlib.import_module(f"kvhal.cli.bench_{name}")
        subject = subjects.add_parser(name, help=summary, description=summary)
        subject.set_defaults(subject=module)
        module.add_arguments(subject)
        subject.add_argument("--json", action="store_true", help="print JSON in place of the table")
        subject.add_argument("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> int:
    if arguments.plot:
        plot.check_can_draw(arguments.plot)
    report = arguments.subject.measure(arguments)
    failures = [Text(f"FAILED: {failure}", "red") for failure in report.failures]
    print_report(report, [*arguments.subject.view(report), *failures], as_json=arguments.json, indent=2)
    if arguments.plot:
        plot.draw(arguments.plot, *arguments.subject.chart(report))
    return 1 if report.failures else 0
