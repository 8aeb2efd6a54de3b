"""Rows as a Markdown table."""

from collections.abc import Sequence

from benchmarks.row import NO_TARGET, Row
from kvhal.bench.timing import Spread

VERDICTS = {True: "met", False: "**missed**", None: "not measured"}


def markdown(rows: Sequence[Row]) -> list[str]:
    lines = ["| Measure | Median (lowest-highest) | Result | Target | |", "|---|---|---|---|---|"]
    for row in rows:
        figures = "<br>".join(
            f"{name}: {_figure(spread)} {row.unit}".rstrip() for name, spread in row.figures.items()
        )
        verdict = "" if row.target == NO_TARGET else VERDICTS[row.met]
        lines.append(f"| {row.measure} | {figures} | {row.result} | {row.target} | {verdict} |")
    return lines


def _figure(spread: Spread) -> str:
    form = ",.0f" if abs(spread.median) >= 100 else ".3g"
    return format(spread.median if spread.low == spread.high else spread, form)
