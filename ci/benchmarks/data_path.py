"""What decides speed on a fast device and shows on a CPU: the cost of each record, of the interpreter's lock,
of a tier's latency and of sharing a sidecar."""

import contextlib
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from benchmarks.data_path_engine import Engine, Size, Wait, wait_busily, wait_idly
from benchmarks.data_path_processes import EngineProcesses
from benchmarks.row import NO_TARGET, Row, UnprovenError
from benchmarks.servers import HOST, Rig
from kvhal.bench.kernels import torch_threads
from kvhal.bench.timing import Spread

KIB, MIB = 1 << 10, 1 << 20
RECORD_SIZES = {"2,048 records": Size(2048, 128 * KIB), "32 records": Size(32, 8 * MIB)}
LOCK_SIZE, LATENCY_SIZE, SHARED_SIZE = Size(128, 4 * MIB), Size(256, MIB), Size(256, 2 * MIB)
ROUNDS, FLUSH_ROUNDS = 9, 5
DELAY_S, ENGINES = 0.002, 8
PLACES = {"in process": False, "through the sidecar": True}
WORK = {"disk": "Restore from disk", "valkey": "Restore from Valkey", "store": "Store"}
MOST_FOR_RECORDS = {"disk": 2, "valkey": 3, "store": 3}
MOST_FOR_LOCK, LEAST_WITH_DELAY, LEAST_WHEN_SHARED = 1.5, 0.8, 0.9

Sample = Callable[[], float]
"""Does the work once, proves it, and returns the seconds of its timed part."""


def records(work: str, rig: Rig) -> Iterator[Row]:
    for place, sidecar in PLACES.items():
        with rig.nested() as own:
            samples = {name: _prepare(work, size, sidecar, own) for name, size in RECORD_SIZES.items()}
            seconds = _in_turn({name: partial(sample, wait_idly) for name, sample in samples.items()})
        yield _slowdown(f"{WORK[work]}, 256 MiB, {place}", seconds, MOST_FOR_RECORDS[work])


def lock(work: str, rig: Rig) -> Iterator[Row]:
    """A busy process takes a core as a busy thread does, but not the interpreter's lock."""

    def beside_a_process(sample: Callable[[Wait], float]) -> float:
        with _busy_process():
            return sample(wait_idly)

    for place, sidecar in PLACES.items():
        with rig.nested() as own:
            sample = _prepare(work, LOCK_SIZE, sidecar, own)
            seconds = _in_turn(
                {
                    "beside a busy thread": partial(sample, wait_busily),
                    "beside a busy process": partial(beside_a_process, sample),
                }
            )
        yield _slowdown(f"{WORK[work]}, 512 MiB, {place}", seconds, MOST_FOR_LOCK)


def flush(rig: Rig) -> Iterator[Row]:
    def sample(engine: Engine) -> float:
        engine.change_prompt()
        return engine.store() + engine.flush()

    for place, sidecar in PLACES.items():
        with rig.nested() as own:
            disks = {name: _disk(own) for name in RECORD_SIZES}
            engines = {name: _full(size, sidecar, own, disks[name]) for name, size in RECORD_SIZES.items()}
            seconds = _in_turn({name: partial(sample, one) for name, one in engines.items()}, FLUSH_ROUNDS)
            for name, engine in engines.items():  # A new pool can have the last prompt only from the disk.
                engine.connect({"memory_size": f"{RECORD_SIZES[name].total_bytes // 8}B", **disks[name]})
                engine.proven_restore("disk")
        yield _slowdown(f"Store and flush to disk, 256 MiB, {place}", seconds, None)


def latency(rig: Rig) -> Iterator[Row]:
    valkey = rig.valkey("valkey")
    ports = {
        f"{DELAY_S * 1e3:g} ms added": rig.delaying_proxy(valkey, DELAY_S),
        "none added": rig.delaying_proxy(valkey, 0),
    }
    delayed_s, direct_s = map(_round_trip_s, ports.values())
    if delayed_s < DELAY_S or direct_s > DELAY_S / 2:
        raise UnprovenError(
            f"a round trip takes {delayed_s:.4f} s with the delay, and {direct_s:.4f} without"
        )
    engines = {
        name: _stored(LATENCY_SIZE, False, rig, {"remote_url": f"valkey://{HOST}:{port}"}, model=name)
        for name, port in ports.items()
    }
    seconds = _in_turn({name: partial(engine.proven_restore, "valkey") for name, engine in engines.items()})
    yield _throughput("Restore from a distant Valkey, 1 MiB records", LATENCY_SIZE, seconds, LEAST_WITH_DELAY)


def shared_sidecar(tier: str, rig: Rig) -> Iterator[Row]:
    """One sidecar serves both sides. Where its pool is small, each side's turn evicts the other's records."""
    total_bytes = SHARED_SIZE.total_bytes
    pool_bytes, below = (3 * total_bytes, {}) if tier == "memory" else (total_bytes // 8, _disk(rig))
    settings = _settings(pool_bytes, True, rig, below)
    sides = {
        name: rig.enter_context(EngineProcesses(count, SHARED_SIZE, settings))
        for name, count in ((f"{ENGINES} engines", ENGINES), ("1 engine", 1))
    }
    seconds = _in_turn({name: partial(side.proven_restore, tier) for name, side in sides.items()})
    yield _throughput(f"One sidecar, 512 MiB in all from {tier}", SHARED_SIZE, seconds, LEAST_WHEN_SHARED)


PARTS: dict[str, Callable[[Rig], Iterator[Row]]] = {
    **{f"records-{work}": partial(records, work) for work in WORK},
    **{f"lock-{work}": partial(lock, work) for work in WORK},
    "flush": flush,
    "latency": latency,
    **{f"engines-{tier}": partial(shared_sidecar, tier) for tier in ("memory", "disk")},
}


def rows(part: str, rig: Rig) -> list[Row]:
    with torch_threads(1):
        return list(PARTS[part](rig))


def _prepare(work: str, size: Size, sidecar: bool, rig: Rig) -> Callable[[Wait], float]:
    if work == "store":
        return partial(_proven_store, _full(size, sidecar, rig, {}))
    if work == "disk":
        below = _disk(rig)
    else:
        below = {"remote_url": f"valkey://{HOST}:{rig.valkey(f'valkey-{size.records}')}"}
    return partial(_stored(size, sidecar, rig, below).proven_restore, work)


def _stored(size: Size, sidecar: bool, rig: Rig, below: Mapping[str, str], model: str = "bench") -> Engine:
    """An engine whose prompt is in the lower tier, behind a pool an eighth of its size."""
    engine = rig.enter_context(Engine(size, model, _settings(size.total_bytes // 8, sidecar, rig, below)))
    engine.store()
    engine.flush()
    return engine


def _full(size: Size, sidecar: bool, rig: Rig, below: Mapping[str, str]) -> Engine:
    """An engine whose pool has room for a prompt and a half, and has been given two."""
    settings = _settings(size.total_bytes * 3 // 2, sidecar, rig, below)
    engine = rig.enter_context(Engine(size, "bench", settings))
    for _ in range(2):
        engine.change_prompt()
        engine.store()
        engine.flush()
    return engine


def _proven_store(engine: Engine, wait: Wait) -> float:
    engine.change_prompt()
    seconds = engine.store(wait)
    engine.proven_restore("memory")
    return seconds


def _disk(rig: Rig) -> dict[str, str]:
    return {"disk_path": tempfile.mkdtemp(dir=rig.folder), "disk_size": "4GiB"}


def _settings(pool_bytes: int, sidecar: bool, rig: Rig, below: Mapping[str, str]) -> dict[str, str]:
    """For an engine. With `sidecar`, the pool and the tier below are those of a new `kvhal serve`."""
    settings = {"memory_size": f"{pool_bytes}B", **below}
    if not sidecar:
        return settings
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    return {"server": str(rig.sidecar(*flags).socket)}


@contextlib.contextmanager
def _busy_process() -> Iterator[None]:
    command = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def _round_trip_s(valkey_port: int) -> float:
    """The shortest of several."""
    seconds = []
    with socket.create_connection((HOST, valkey_port)) as connection, connection.makefile("rb") as replies:
        for _ in range(20):
            started = time.perf_counter()
            connection.sendall(b"PING\r\n")
            replies.readline()
            seconds.append(time.perf_counter() - started)
    return min(seconds)


def _in_turn(samples: Mapping[str, Sample], rounds: int = ROUNDS) -> dict[str, list[float]]:
    """Each one's seconds in each round, after a warm-up round."""
    taken = [{name: sample() for name, sample in samples.items()} for _ in range(1 + rounds)]
    return {name: [seconds[name] for seconds in taken[1:]] for name in samples}


def _slowdown(measure: str, seconds: Mapping[str, list[float]], most: float | None) -> Row:
    """The baseline is the second."""
    tried, baseline = map(statistics.median, seconds.values())
    return Row(
        measure=f"{measure}: {' against '.join(seconds)}",
        unit="ms",
        figures={
            f"kvhal, {name}": Spread.of([1e3 * one for one in times]) for name, times in seconds.items()
        },
        result=f"{tried / baseline:.2f}x the time",
        target=NO_TARGET if most is None else f"≤ {most}x",
        met=None if most is None else tried / baseline <= most,
    )


def _throughput(measure: str, size: Size, seconds: Mapping[str, list[float]], least: float) -> Row:
    """The baseline is the second."""
    tried, baseline = map(statistics.median, seconds.values())
    return Row(
        measure=f"{measure}: {' against '.join(seconds)}",
        unit="GB/s",
        figures={
            f"kvhal, {name}": Spread.of_gb_per_s(size.total_bytes, one) for name, one in seconds.items()
        },
        result=f"{baseline / tried:.2f} of the throughput",
        target=f"≥ {least}",
        met=baseline / tried >= least,
    )
