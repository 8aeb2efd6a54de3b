"""Runs the chosen parts, and writes their table as Markdown, JSON and a plot."""

import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from pathlib import Path

import msgspec

from benchmarks import (
    chats,
    data_path,
    hits,
    no_reuse,
    options,
    step_cost,
    table,
    trace_replay,
    trace_serving,
)
from benchmarks.row import Row, UnprovenError
from benchmarks.servers import Rig
from kvhal.bench.plot import Panel, draw
from kvhal.errors import SetupError
from kvhal.hal import open_device


def main() -> int:
    arguments = options.parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the servers are stopped.
    (logs := arguments.out / "logs").mkdir(parents=True, exist_ok=True)
    tiers = [tier for tier in options.HITS if tier in arguments.parts]
    parts: dict[str, Callable[[Rig], list[Row]]] = (
        {" ".join(tiers): partial(hits.rows, tiers)} if tiers else {}
    )
    others = {
        "no-reuse": no_reuse.rows,
        "no-reuse-small": no_reuse.rows_of_a_small_model,
        "chats": chats.rows,
        "step": step_cost.rows,
        **{f"local:{part}": partial(_local_rows, part) for part in options.SUBPARTS["local"]},
        **{f"data-path:{part}": partial(data_path.rows, part) for part in options.SUBPARTS["data-path"]},
        "trace:replay": partial(trace_replay.rows, arguments.trace, arguments.against),
        "trace:vllm": partial(trace_serving.rows, arguments.trace),
    }
    parts |= {name: measure for name, measure in others.items() if name in arguments.parts}
    rows, failures = [], []
    for name, measure in parts.items():
        started = time.monotonic()
        print(f"Measuring {name} ...", end=" ", file=sys.stderr, flush=True)
        try:
            # Not in the system's temporary folder, which may be in memory: the disk tiers go here.
            with tempfile.TemporaryDirectory(dir=arguments.out) as folder, Rig(Path(folder), logs) as rig:
                rows += measure(rig)
        except (UnprovenError, SetupError) as error:
            failures.append(f"{name}: {error}")
        except Exception as error:  # noqa: BLE001 - one part's fault must not cost the run its later parts
            traceback.print_exc()
            failures.append(f"{name}: {error!r}")
        print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)
        _write(arguments.out, rows, failures)
    print((arguments.out / "table.md").read_text())
    return 1 if failures else 0


def _local_rows(part: str, _rig: Rig) -> list[Row]:
    return import_module("benchmarks.local_rows").rows(part)


def _write(out: Path, rows: list[Row], failures: list[str]) -> None:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("vllm", "lmcache", "torch"))
    machine = f"{open_device('cpu').info.name}, {len(os.sched_getaffinity(0))} cores; {versions}"
    lines = [machine, "", *table.markdown(rows)]
    lines += [f"\nFAILED: {failure}" for failure in failures]
    (out / "table.md").write_text("\n".join(lines) + "\n")
    report = {"machine": machine, "rows": rows, "failures": failures}
    (out / "table.json").write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    panels = [Panel(row.measure, row.unit, row.figures) for row in rows if len(row.figures) > 1]
    draw(out / "performance.svg", machine, panels)


if __name__ == "__main__":
    sys.exit(main())
