"""The trace through `Cache` alone: its hits against an ideal LRU, and its time against another release's."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import checkout_site
import msgspec

from benchmarks import trace_file
from benchmarks.row import Row, UnprovenError
from benchmarks.servers import Rig
from benchmarks.trace_player import DISK_BLOCKS
from kvhal.bench.timing import Spread

HITS = {"measure": "Mooncake's trace: blocks hit", "target": "≥ 1.0 of an ideal LRU's"}
TIME = {"measure": "Mooncake's trace: time to replay", "target": "≤ 1/3 of release adf2007's"}


class Replay(msgspec.Struct):
    hits: int
    seconds: float
    package: str


def rows(trace: Path | None, other_checkout: Path | None, rig: Rig) -> list[Row]:
    if trace is None:
        return [Row(**row, result=trace_file.ABSENT, met=None) for row in (HITS, TIME)]
    ours = [_replay(trace, rig)]
    figures, result, met = {}, "no other release to compare with; give --against CHECKOUT", None
    if other_checkout:
        checkout_site.lay_out(other_checkout, site := rig.folder / "site", "cpu")
        theirs = _replay(trace, rig, site)
        ours.append(_replay(trace, rig))  # Before and after, in case the machine's speed drifts.
        ratio = statistics.median(one.seconds for one in ours) / theirs.seconds
        figures = {other_checkout.name: Spread.of([theirs.seconds])}
        result, met = f"{ratio:.2f} of the time of {other_checkout.name}", ratio <= 1 / 3
    figures = {"kvhal": Spread.of([one.seconds for one in ours]), **figures}
    return [_hits_row(trace, ours), Row(**TIME, unit="s", figures=figures, result=result, met=met)]


def _hits_row(trace: Path, replays: list[Replay]) -> Row:
    prompts = [request.whole_blocks for request in trace_file.read(trace)]
    ideal, total = trace_file.ideal_lru_hits(prompts, DISK_BLOCKS), sum(map(len, prompts))
    hits = {"kvhal": [one.hits for one in replays], "ideal LRU": [ideal]}
    ratio = statistics.median(hits["kvhal"]) / ideal
    figures = {name: Spread.of([100 * count / total for count in counts]) for name, counts in hits.items()}
    return Row(**HITS, unit="%", figures=figures, result=f"{ratio:.3f} of an ideal LRU's", met=ratio >= 1)


def _replay(trace: Path, rig: Rig, site: Path | None = None) -> Replay:
    """In a new process, on the kvhal in `site` if one is given."""
    path = os.pathsep.join(map(str, filter(None, [site, *sys.path])))
    with tempfile.TemporaryDirectory(dir=rig.folder) as folder:
        command = [sys.executable, "-m", "benchmarks.trace_player", trace, folder]
        variables = {**os.environ, "PYTHONPATH": path}
        ended = subprocess.run(command, cwd=rig.folder, env=variables, capture_output=True, text=True)
    if ended.returncode:
        raise UnprovenError(f"the replay failed: {ended.stderr[-2000:]}")
    replay = msgspec.json.decode(ended.stdout, type=Replay)
    if site and Path(replay.package).parent != site:
        raise UnprovenError(f"the other release's replay ran on {replay.package}")
    return replay
