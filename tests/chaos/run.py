"""A chaos run. It prints its figures as JSON, and exits with 1 if a promise was broken.

python -m tests.chaos.run FOLDER [--minutes 30] [--seed 1]

It moves into namespaces of its own, where it mounts a small disk and where nothing outlives it.
"""

import argparse
import contextlib
import json
import os
import random
import sys
import time
from collections import defaultdict
from pathlib import Path

_RUSH_S = 0.2
_WARM_UP_S = 3.0


def episodes_of(dice, seconds):
    """Yields faults to apply together, and for how long. First comes each alone, a stall for two time-outs.

    The sidecar is ended only in the first half, so that it has a long life in which a leak would show.
    """
    from tests.chaos import faults
    from tests.chaos.engine import TIMEOUT_S

    began, long_s = time.monotonic(), 2 * TIMEOUT_S + 0.5
    rest = [fault for fault in faults.ALL if fault not in faults.SIDECAR_ENDS]
    for fault in (*faults.SIDECAR_ENDS, *dice.sample(rest, len(rest))):
        yield [fault], long_s if fault in faults.STALLS else 1
    while (passed := time.monotonic() - began) < seconds:
        choices = faults.ALL if passed < seconds / 2 else rest
        first, second = dice.choice(choices), dice.choice(choices)
        # Each stall may cost a time-out of its own, and damage needs its tier and its witness awake.
        apart = first.__name__.split("_")[0] != second.__name__.split("_")[0]
        both = apart and first not in faults.STALLS and second not in faults.DAMAGE and dice.random() < 0.6
        yield [first, second][: 1 + both], dice.choice([0.1, 1, TIMEOUT_S, long_s, 2 * long_s])


def run(folder, seed, seconds, sabotaged):
    from tests.chaos import sabotage, verdict
    from tests.chaos.world import World

    plan = episodes_of(random.Random(seed), seconds)
    if sabotaged:
        sabotage.plant()
        plan = [([fault], 4.5 if "stopped" in fault.__name__ else 0) for fault in sabotage.FAULTS]
    dice, episodes, samples = random.Random(seed), [], defaultdict(list)
    with contextlib.ExitStack() as stack:
        world, began = World(stack, folder, seed), time.monotonic()

        def rush():
            for engine in world.engines:
                engine.ask("rush", _RUSH_S)
            time.sleep(dice.uniform(0.2, 0.8) * _RUSH_S)

        def sample():
            for child in (world.sidecar, *world.engines):
                samples[child.name].append(child.usage())

        rush()
        time.sleep(_WARM_UP_S)
        sample()
        for together, hold_s in plan:
            rush()
            with contextlib.ExitStack() as during:
                for fault in together:
                    during.enter_context(fault(world, dice))
                time.sleep(hold_s)
            episode = {"faults": [fault.__name__ for fault in together], "hold_s": hold_s}
            episode["time_to_hit"] = world.time_to_hit(verdict.RECOVERY_S * (1 if sabotaged else 6))
            episodes.append(episode)
            print(time.strftime("%X"), json.dumps(episode), file=sys.stderr, flush=True)
            time.sleep(dice.uniform(0, 1))
            sample()
        minutes = round((time.monotonic() - began) / 60, 1)
        leased_bytes = leased_when_idle(world, 1 if sabotaged else 60)
    figures = verdict.figures_of(world.requests_file, episodes, samples, leased_bytes, folder.glob("*.log"))
    return {"seed": seed, "minutes": minutes, **figures, "broken": verdict.broken_promises(figures)}


def leased_when_idle(world, patience_s):
    for engine in world.engines:
        engine.ask("end")
    deadline = time.monotonic() + patience_s
    while True:
        pools = [world.sidecar_figures(), *(engine.ask("stats") for engine in world.engines)]
        if not (leased := sum(pool["pool_leased_bytes"] for pool in pools)) or time.monotonic() > deadline:
            return leased
        time.sleep(0.1)


def ask_for_priority():
    """It needs little of the processor, but promptly, or it would time the machine's other work."""
    with contextlib.suppress(OSError):
        os.nice(-10)
        if os.getsid(0) == os.getpid():  # Linux divides the processor between sessions first.
            Path("/proc/self/autogroup").write_text("-10")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, for the logs")
    parser.add_argument("--minutes", type=float, default=0, help="by default, until each fault has come once")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sabotaged", action="store_true", help="plant defects, which the run must find")
    arguments = parser.parse_args()
    if os.getpid() != 1:
        from tests.stores.servers import in_own_network

        ask_for_priority()
        private = ["unshare", "--mount-proc", "--pid", "--kill-child", sys.executable, "-m", __spec__.name]
        command = in_own_network([*private, *sys.argv[1:]])
        os.execvpe(command[0], command, os.environ | {"OMP_NUM_THREADS": "1", "KVHAL_LOG_LEVEL": "WARNING"})
    arguments.folder.mkdir(parents=True)
    report = run(arguments.folder.resolve(), arguments.seed, arguments.minutes * 60, arguments.sabotaged)
    print(json.dumps(report, indent=2))
    return int(bool(report["broken"]))


if __name__ == "__main__":
    sys.exit(main())
