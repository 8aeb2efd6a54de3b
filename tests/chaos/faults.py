"""Each fault is a context manager on a `World`: it strikes on entry, and is over on exit.

Faults that overlap begin in the order of `ALL` and end in reverse. So those that need a witness come first,
then those that go on striking inside the engines, then the kills, and last the stalls.
"""

import contextlib
import errno
import functools
import os
import re
import shutil
import signal
import time

from tests.chaos import machine
from tests.chaos.engine import LATE_S
from tests.chaos.world import DISK_BYTES, FILE_SYSTEM_BYTES, STORE_OPTIONS

ALL = []
STOP_S = 10
"""A sidecar ends this soon after SIGTERM, or after the death of its last rank."""
_DAY_NS = 86_400 * 10**9


def fault(words, takes="", *, stalls=False, ends_lasting=False):
    """No two faults that take the same part overlap. `ends_lasting` if it ends a process that may leak."""

    def register(function):
        manager = contextlib.contextmanager(function)
        manager.words, manager.takes = words, {function.__name__, *takes.split()}
        manager.stalls, manager.ends_lasting = stalls, ends_lasting
        ALL.append(manager)
        return manager

    return register


@fault("Records corrupted on disk")
def disk_corrupted(world, dice):
    def damage():
        records = world.records()
        for record in dice.sample(records, len(records) // 3):
            with contextlib.suppress(FileNotFoundError), open(record, "r+b") as file:
                if data := file.read():
                    file.seek(0)
                    file.write(_damaged(data, dice.choice(records).read_bytes(), dice))
                    file.truncate()

    _until_felt(world, "a corrupt record on disk", _counter(world, "corrupt_records.disk"), damage, 1)
    yield


@fault("Records corrupted in the store")
def store_corrupted(world, dice):
    def damage():
        names = sorted(world.store.call("KEYS", "*"))
        for name in dice.sample(names, min(len(names) // 3, 400)):
            mine, other = world.store.call("MGET", name, dice.choice(names))
            if mine and other:
                world.store.call("SET", name, _damaged(mine, other, dice), "XX")

    _until_felt(world, "a corrupt record in the store", _counter(world, "corrupt_records.valkey"), damage, 1)
    yield


@fault("Store at `maxmemory` with `volatile-lru`")
def store_full(world, dice):
    def figure(section, name):
        return int((re.findall(rb"%b(\d+)" % name, world.store.call("INFO", section)) or [0])[0])

    def configure(maxmemory, maxmemory_policy):
        world.store.call("CONFIG", "SET", "maxmemory-policy", maxmemory_policy, "maxmemory", maxmemory)

    configure(max(figure("memory", b"used_memory:"), 8 << 20), "volatile-lru")
    _until_felt(
        world, "a full store", lambda: figure("errorstats", b"OOM:count="), lambda: world.rush(0.2), 1
    )
    world.expect("a full store keeps the newest prompts", lambda: world.keeps_newest("valkey"))
    yield
    configure(**STORE_OPTIONS)


@fault("Clock a day ahead or behind, and put right", "disk")
def clock_stepped(world, dice):
    step_ns = dice.choice([_DAY_NS, -_DAY_NS])
    machine.state.clock_step_ns = step_ns
    world.rush(0.3)
    world.expect("the disk keeps the newest prompts after a clock step", lambda: world.keeps_newest("disk"))
    yield
    machine.state.clock_step_ns = 0
    world.expect("the disk keeps the newest prompts after a clock step", lambda: world.keeps_newest("disk"))


@fault("File system smaller than `disk_size`", "disk")
def disk_cramped(world, dice):
    with _ballast(world, FILE_SYSTEM_BYTES - DISK_BYTES * 3 // 4) as fill:

        def is_cramped():
            world.lasting["own"].ask("rush", 0.003)
            return fill()

        world.expect("the disk tier gives up room on a full file system", is_cramped)
        world.expect("a full file system keeps the newest prompts", lambda: world.keeps_newest("disk"))
        yield


@fault("File system full", "disk")
def disk_filled(world, dice):
    """Another program takes every free byte, and then what evictions free."""
    with _ballast(world, FILE_SYSTEM_BYTES) as fill:
        _until_felt(world, "a full disk", _counter(world, "unwritten_records.disk"), fill, 0)
        yield


@fault("Over 64 shards attached under load", "caches")
def shards_attached(world, dice):
    for engine in (engines := world.lasting.values()):
        world.strikes["attaches"] += engine.ask("attach_many")
        world.expect("a cache with many shards hits", functools.partial(world.hits, engine))
    yield
    for engine in engines:
        engine.ask("reopen")


@fault("Cache closed under load, and opened again", "caches")
def caches_reopened(world, dice):
    """The first rank is spared, as only the rank that started a private sidecar starts it again."""
    with _inside(world, "reopenings", [one for one in world.engines if one is not world.ranks[0]]):
        yield


@fault("Engines fork")
def engines_forked(world, dice):
    with _inside(world, "forks", dice.sample(world.engines, 3)):
        yield


@fault("Connections cut, with late device copies")
def connections_cut(world, dice):
    with _inside(world, "cuts", [one for one in world.engines if one.mode != "own"]):
        world.store.call("CLIENT", "KILL", "TYPE", "normal")
        time.sleep(0.3)
        world.rush(LATE_S / 2)  # So that others want the slots that the late copies read.
        yield


@fault("No thread can be started")
def threads_refused(world, dice):
    """Connections are cut, so that the sidecar needs threads."""
    machine.state.limited_since = time.monotonic()
    engine = world.lasting[dice.choice(["worker", "server"])]
    _until_felt(
        world, "a refused thread", lambda: machine.state.refused_threads, lambda: engine.ask("cut"), 1
    )
    yield
    machine.state.limited_since = 0


@fault("Socket's folder wiped, and the old sidecar ended later", "sidecar", ends_lasting=True)
def socket_folder_wiped(world, dice):
    old = world.sidecar
    shutil.rmtree(world.socket.parent)
    world.start_sidecar()
    yield
    old.signal(signal.SIGTERM)
    _await_end(world, old, time.monotonic())
    world.expect("an old sidecar leaves the new one's socket", world.sidecar_accepts, 1)


@fault("Sidecar killed", "sidecar", ends_lasting=True)
def sidecar_killed(world, dice):
    world.sidecar.kill()
    yield
    world.start_sidecar()


@fault("Sidecar sent SIGTERM", "sidecar", ends_lasting=True)
def sidecar_terminated(world, dice):
    world.sidecar.signal(signal.SIGTERM)
    _await_end(world, world.sidecar, time.monotonic())
    yield
    world.start_sidecar()


@fault("Store killed, and back empty", "store")
def store_killed(world, dice):
    world.store.kill()
    yield
    world.store.start()


@fault("Engine killed")
def engine_killed(world, dice):
    world.mortal.kill()
    yield
    world.mortal = world.start_mortal()


@fault("Rank killed", "ranks")
def rank_killed(world, dice):
    world.ranks[1].kill()
    yield
    world.ranks[1] = world.start_rank(1)


@fault("Both ranks killed, one after the other", "ranks private", ends_lasting=True)
def ranks_killed(world, dice):
    """Their sidecar must outlive the rank that started it, and not the last."""
    sidecar, (first, second) = world.private_sidecar(), world.ranks
    first.kill()
    yield
    second.kill()
    if not world.expect("a private sidecar ends with its ranks", lambda: not sidecar.lives(), STOP_S):
        sidecar.signal(signal.SIGKILL)
    world.ranks = [world.start_rank(number) for number in range(2)]


@fault("Ranks' private sidecar killed", "private", ends_lasting=True)
def private_sidecar_killed(world, dice):
    def is_replaced():
        new = world.private_sidecar()
        return new and new.pid != old.pid and new.usage()["threads"] > 1

    (old := world.private_sidecar()).signal(signal.SIGKILL)
    yield
    world.expect("a private sidecar is started again", is_replaced)


@fault("Sidecar sent SIGTERM while the store is stopped", "sidecar store", ends_lasting=True)
def sidecar_terminated_over_stopped_store(world, dice):
    """Its successor starts while it still waits for its writes."""
    with _stopped(world.store):
        world.rush(0.2)
        time.sleep(0.2)
        (old := world.sidecar).signal(signal.SIGTERM)
        signalled = time.monotonic()
        if not world.expect("a sidecar gives up its socket on SIGTERM", lambda: not world.socket.exists(), 3):
            old.process.join(STOP_S)
        world.start_sidecar()
        _await_end(world, old, signalled)
        yield


@fault("Sidecar stopped", "sidecar", stalls=True)
def sidecar_stopped(world, dice):
    with _stopped(world.sidecar):
        yield


@fault("Ranks' private sidecar stopped", "private", stalls=True)
def private_sidecar_stopped(world, dice):
    with _stopped(world.private_sidecar()):
        yield


@fault("Store stopped", "store", stalls=True)
def store_stopped(world, dice):
    with _stopped(world.store):
        yield


@fault("Engine or rank stopped", stalls=True)
def engine_stopped(world, dice):
    with _stopped(dice.choice(world.engines)):
        yield


@contextlib.contextmanager
def _stopped(process):
    process.stop()
    yield
    process.resume()


@contextlib.contextmanager
def _inside(world, name, engines):
    for engine in engines:
        engine.ask("begin", name)
    yield
    for engine in world.engines:
        engine.ask("relent", name)
    for engine in world.engines:
        world.strikes += engine.ask("finish", name)


@contextlib.contextmanager
def _ballast(world, size_bytes):
    """Gives a function that grows another program's file as far as it can, and says if it has that size."""
    with open(world.disk / "ballast", "wb", buffering=0) as ballast:

        def fill():
            try:
                while ballast.tell() < size_bytes:
                    ballast.write(bytes(1 << 16))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
            return ballast.tell() >= size_bytes

        os.unlink(ballast.name)
        yield fill
        ballast.truncate(0)  # A process forked meanwhile holds the file open.


def _await_end(world, sidecar, signalled):
    patience_s = signalled + STOP_S - time.monotonic()
    if not world.expect("a sidecar ends well on SIGTERM", lambda: sidecar.process.exitcode == 0, patience_s):
        sidecar.process.kill()
        sidecar.process.join()
    world.slowest_stop_s = max(world.slowest_stop_s, round(time.monotonic() - signalled, 1))


def _damaged(data, other, dice):
    """One bit changed, most often; or cut short, made longer, or replaced by another record."""
    at = dice.randrange(len(data))
    flipped = data[:at] + bytes([data[at] ^ 1 << dice.randrange(8)]) + data[at + 1 :]
    return dice.choice([flipped, flipped, flipped, data[:at] or b"?", data + b"more", other])


def _counter(world, name):
    def read():
        witness = world.lasting["own"]
        witness.ask("rush", 0.003)
        return witness.ask("stats")[name]

    return read


def _until_felt(world, what, count, strike, every_s):
    """So that no run passes because its faults missed."""
    before, next_strike = count(), 0

    def felt():
        nonlocal next_strike
        if time.monotonic() >= next_strike:
            strike()
            next_strike = time.monotonic() + every_s
        return count() > before

    world.expect(f"{what} is met", felt)
