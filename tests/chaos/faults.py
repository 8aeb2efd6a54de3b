"""Each fault is a context manager on a `World`: it strikes on entry, and is over on exit."""

import contextlib
import errno
import os
import signal
import time

from tests.engine.rig import eventually


@contextlib.contextmanager
def sidecar_killed(world, dice):
    world.sidecar.end()
    yield
    world.start_sidecar()


@contextlib.contextmanager
def sidecar_terminated(world, dice):
    world.sidecar.end(signal.SIGTERM)
    yield
    world.start_sidecar()


@contextlib.contextmanager
def store_killed(world, dice):
    world.store.kill()
    yield
    world.store.start()


@contextlib.contextmanager
def engine_killed(world, dice):
    world.mortal.end()
    yield
    world.mortal = world.start_engine()


def sidecar_stopped(world, dice):
    return _stopped(world.sidecar)


def store_stopped(world, dice):
    return _stopped(world.store)


def engine_stopped(world, dice):
    return _stopped(dice.choice([world.mortal, *world.lasting.values()]))


@contextlib.contextmanager
def disk_corrupted(world, dice):
    def damage():
        records = world.records()
        for record in dice.sample(records, len(records) // 3):
            with contextlib.suppress(FileNotFoundError), open(record, "r+b") as file:
                data = _damaged(file.read(), dice.choice(records).read_bytes(), dice)
                file.seek(0)
                file.write(data)
                file.truncate()

    _until_felt(world, "corrupt_records.disk", damage, 1)
    yield


@contextlib.contextmanager
def store_corrupted(world, dice):
    def damage():
        names = sorted(world.store.call("KEYS", "*"))
        for name in dice.sample(names, min(len(names) // 3, 400)):
            mine, other = world.store.call("MGET", name, dice.choice(names))
            if mine and other:
                world.store.call("SET", name, _damaged(mine, other, dice), "XX")

    _until_felt(world, "corrupt_records.valkey", damage, 1)
    yield


@contextlib.contextmanager
def disk_filled(world, dice):
    """Another program takes every free byte, and then what evictions free."""
    with open(world.disk / "ballast", "wb", buffering=0) as ballast:

        def fill():
            try:
                while True:
                    ballast.write(bytes(1 << 16))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

        os.unlink(ballast.name)
        _until_felt(world, "tier_errors.disk", fill, 0)
        yield
        ballast.truncate(0)  # A process forked meanwhile holds the file open.


STALLS = (sidecar_stopped, store_stopped, engine_stopped)
SIDECAR_ENDS = (sidecar_killed, sidecar_terminated)
DAMAGE = (disk_corrupted, store_corrupted, disk_filled)
ALL = (*SIDECAR_ENDS, *STALLS, *DAMAGE, store_killed, engine_killed)


@contextlib.contextmanager
def _stopped(process):
    process.stop()
    yield
    process.resume()


def _damaged(data, other, dice):
    """One bit changed, most often; or cut short, made longer, or replaced by another record."""
    at = dice.randrange(len(data))
    flipped = data[:at] + bytes([data[at] ^ 1 << dice.randrange(8)]) + data[at + 1 :]
    return dice.choice([flipped, flipped, flipped, data[:at] or b"?", data + b"more", other])


def _until_felt(world, counter, strike, every_s):
    """So that no run passes because its faults missed."""
    witness, next_strike = world.lasting["own"], 0
    before = witness.ask("stats")[counter]

    def felt():
        nonlocal next_strike
        if time.monotonic() >= next_strike:
            strike()
            next_strike = time.monotonic() + every_s
        return witness.ask("stats")[counter] > before

    eventually(felt)
