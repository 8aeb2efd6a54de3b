"""Real conversations with a sidecar, as seeds, and a mutator that keeps most of their structure."""

import contextlib
import functools
import random
import struct
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import get_args
from unittest import mock

import msgspec

from kvhal.cli.target import Target
from kvhal.config import load_settings
from kvhal.hal import open_device
from kvhal.sidecar import protocol as p
from kvhal.sidecar import wire
from kvhal.sidecar.server import Sidecar
from tests.engine.rig import RECORD_BYTES, Rig, tokens_of

POOL_BYTES = 8 * RECORD_BYTES
PROMPT = tokens_of(1, 6)
RUN = "fuzz"
BLOCKS = 48
_LENGTH = struct.Struct("<I")
_EDGES = [0, 1, -1, 2, 3, 16, 4095, 4096, 8192, 1 << 17, 1 << 31, 1 << 48, (1 << 63) - 1, (1 << 64) - 1]
_ODD = [None, True, False, 0.0, 1e-9, 86_400.0, float("nan"), float("inf"), "", "\0", b"", [], [[]], {}]
_TYPES = [kind.__name__ for kind in (*get_args(p.Request), *get_args(p.Reply))]


@functools.cache
def record_conversations():
    """For a look-up, a store and a restore of `PROMPT`, a survey and a clear: the requests and replies."""
    heard, send = defaultdict(list), wire.Wire.send

    def overhear(self, message, *rest):
        heard[self].append(message)
        send(self, message, *rest)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = load_settings({"memory_size": f"{POOL_BYTES}B", "disk_path": folder / "disk"})
        sidecar = stack.enter_context(contextlib.closing(Sidecar(folder / "socket", settings)))
        sidecar.common.run = RUN
        stack.enter_context(mock.patch.object(wire.Wire, "send", overhear))

        def converse(act):
            with Rig(open_device("cpu"), blocks=BLOCKS, server=folder / "socket") as rig:
                known = set(heard)
                act(rig)
                requests, replies = (heard[end] for end in list(heard) if end not in known)
            assert sidecar.common.storage.flush(60)
            return requests, replies

        store = converse(lambda rig: rig.store(PROMPT))
        converse(lambda rig: rig.store(tokens_of(2, 6)))  # So that part of the restore is from the disk.
        lookup = converse(lambda rig: rig.shard.lookup(PROMPT))
        restore = converse(lambda rig: rig.restore(PROMPT))
        operator = Target(load_settings({"server": folder / "socket"}), lambda _: None)
        survey = converse(lambda _: operator.survey(check=True))
        clear = converse(lambda _: operator.clear(["memory", "disk"], "model"))
        return {"lookup": lookup, "store": store, "restore": restore, "survey": survey, "clear": clear}


def stream_of(messages):
    return b"".join(map(wire.encode, messages))


class Mutator:
    """Changes a field, or drops, repeats or borrows a message. Sometimes it changes raw bytes."""

    def __init__(self, seeds):
        self._bodies = [body for seed in seeds for body in _bodies(seed)]

    def __call__(self, data, most_bytes, seed):
        dice, bodies = random.Random(seed), _bodies(data)
        if not bodies or dice.random() < 0.1:
            return _garbled(data, dice)[:most_bytes]
        at, roll = dice.randrange(len(bodies)), dice.random()
        if roll < 0.15:
            del bodies[at]
        elif roll < 0.4:
            bodies.insert(at + 1, dice.choice(dice.choice([bodies, self._bodies])))
        elif roll < 0.5:
            bodies[at] = _garbled(bodies[at], dice)
        else:
            with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
                bodies[at] = msgspec.msgpack.encode(_changed(msgspec.msgpack.decode(bodies[at]), dice))
        return b"".join(_LENGTH.pack(len(body)) + body for body in bodies)[:most_bytes]


def _garbled(data, dice):
    at = dice.randint(0, len(data))
    new = dice.choice([b"", dice.randbytes(1), dice.randbytes(4), dice.randbytes(1) * dice.choice([4, 2000])])
    return data[:at] + new + data[at + dice.choice([0, 1, len(new), len(data)]) :]


def _bodies(data):
    bodies, at = [], 0
    while at + _LENGTH.size <= len(data):
        end = at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0]
        bodies.append(data[at + _LENGTH.size : end])
        at = end
    return bodies


def _changed(value, dice):
    if dice.random() < 0.05:
        return dice.choice(_ODD + _EDGES)
    match value:
        case dict() if value:
            key = dice.choice([key for key in value if key != "type" or dice.random() < 0.2] or list(value))
            return {**value, key: _changed(value[key], dice)}
        case list() if value:
            at = dice.randrange(len(value))
            changed = [_changed(value[at], dice)]
            middle = dice.choice([[], [value[at]] * 2, [value[at], *changed], changed, changed, changed])
            return [*value[:at], *middle, *value[at + 1 :]]
        case bool():
            return not value
        case int():
            return dice.choice([value + 1, value - 1, value * 2, value // 2, dice.choice(_EDGES)])
        case bytes():
            return dice.randbytes(dice.choice([len(value), len(value), 0, 4004, 4005]))
        case str():
            return dice.choice([*_TYPES, "busy", "full", "memory", "disk", "remote", "model", "x" * 300])
    return dice.choice(_ODD + _EDGES)
