"""The time that vLLM spends in the connector in a decode step, scheduler and worker together."""

import os
import subprocess
import sys

import msgspec

from benchmarks.models import small_llama
from benchmarks.row import Row
from benchmarks.servers import VARIABLES, Rig
from kvhal.bench.timing import Spread
from kvhal.errors import SetupError

REQUESTS = 256
MOST_MICROSECONDS = 100


def rows(rig: Rig) -> list[Row]:
    model = small_llama(rig.folder, layers=2, hidden=256, mlp=256, heads=4, kv_heads=2)
    log, result = rig.logs / "step.log", rig.folder / "steps.json"
    command = [sys.executable, "-m", "benchmarks.timed_engine", model.name, str(REQUESTS), str(result)]
    with log.open("w") as output:
        if subprocess.call(command, env=os.environ | VARIABLES, stdout=output, stderr=output):
            raise SetupError(f"the timed engine failed; see {log}")
    spread = Spread.of(steps := msgspec.json.decode(result.read_bytes(), type=list[float]))
    return [
        Row(
            measure=f"Connector's cost per decode step, {REQUESTS} running requests",
            unit="µs",
            figures={"kvhal": spread},
            result=f"{spread.median:.0f} µs over {len(steps)} steps",
            target=f"≤ {MOST_MICROSECONDS} µs",
            met=spread.median <= MOST_MICROSECONDS,
        )
    ]
