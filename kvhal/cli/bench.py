"""`kvhal bench`: measure this machine."""

import argparse

import msgspec
from rich.console import Console
from rich.table import Table

from kvhal.bench.kernels import Report, Spread, measure_kernels
from kvhal.bench.workload import LAYOUTS
from kvhal.config import values
from kvhal.hal import open_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subjects = parser.add_subparsers(required=True, metavar="SUBJECT")
    summary = "time each working kernel's gather and scatter beside a contiguous copy"
    kernels = subjects.add_parser("kernels", help=summary, description=summary)
    kernels.set_defaults(measure=_kernels)
    kernels.add_argument("--json", action="store_true", help="print JSON in place of the table")
    kernels.add_argument("--platform", help="the backend to measure (default: the one detected)")
    kernels.add_argument("--threads", type=_count, default=1, help="CPU threads for a copy (default: 1)")
    kernels.add_argument("--rounds", type=_count, default=7, help="timed copies of each kind (default: 7)")
    kernels.add_argument(
        "--size",
        type=_size,
        default="512MiB",
        help="of one copy (default: %(default)s); it takes as much host memory, and twice that on the device",
    )


def run(arguments: argparse.Namespace) -> int:
    return int(arguments.measure(arguments))


def _kernels(arguments: argparse.Namespace) -> int:
    device = open_device(arguments.platform)
    report = measure_kernels(
        device, size_bytes=arguments.size, threads=arguments.threads, rounds=arguments.rounds
    )
    if arguments.json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        _show(report)
    return 1 if report.failures else 0


def _show(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{report.platform}: {report.device}; evidence: {report.evidence.value}")
    console.print(f"threads: {report.threads}; median (lowest-highest) of {report.rounds} rounds")
    table = Table("layout", "copy", "method", "GB/s", "ratio to the limit")
    for layout in LAYOUTS:
        for result in (result for result in report.results if result.layout == layout.name):
            figures = _spread(result.gb_per_s, ".1f"), _spread(result.ratio, ".2f")
            table.add_row(result.layout, result.direction.value, result.method, *figures)
        table.add_section()
    console.print(table)
    for layout in LAYOUTS:
        console.print(f"{layout.name}: {layout.about}")
    for name, state in report.kernels.items():
        console.print(f"kernel {name} {state}")
    for refusal in report.refusals:
        console.print(f"not measured: {refusal}")
    for failure in report.failures:
        console.print(f"FAILED: {failure}", style="red")


def _spread(spread: Spread, form: str) -> str:
    return f"{spread.median:{form}} ({spread.low:{form}}-{spread.high:{form}})"


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1024")
    return int(text)


def _size(text: str) -> int:
    try:
        return values.size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size: {error}") from None
