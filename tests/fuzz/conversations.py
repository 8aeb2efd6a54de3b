"""Real conversations with a sidecar, as seeds, and a mutator that keeps most of their structure."""

import contextlib
import functools
import random
import struct
import tempfile
from pathlib import Path
from typing import get_args
from unittest import mock

import msgspec

from kvhal.cli.serve import share_opener
from kvhal.cli.target import Target
from kvhal.config import load_settings
from kvhal.engine import exports
from kvhal.hal import Capability, DeviceError, State, open_device
from kvhal.sidecar import protocol as p
from kvhal.sidecar import wire
from kvhal.sidecar.server import Sidecar
from kvhal_backends.sim import SimDevice
from tests.engine.rig import RECORD_BYTES, Rig, tokens_of

POOL_BYTES = 8 * RECORD_BYTES
PROMPT = tokens_of(1, 6)
RUN = "fuzz"
BLOCKS = 48
HELLO, WELCOME = p.Hello(p.VERSION, "client", "engine"), p.Welcome(RUN, POOL_BYTES)
_MOST_SHARED_BYTES = 1 << 20
_LENGTH = struct.Struct("<I")
_EDGES = [0, 1, -1, 2, 3, 16, 4095, 4096, 8192, 1 << 17, 1 << 31, 1 << 48, (1 << 63) - 1, (1 << 64) - 1]
_ODD = [None, True, False, 0.0, 1e-9, 86_400.0, float("nan"), float("inf"), "", "\0", b"", [], [[]], {}]
_TYPES = [kind.__name__ for kind in (*get_args(p.Request), *get_args(p.Reply))]


class LoneDevice(SimDevice):
    """A device for `server` mode that knows nothing of other processes: a handle opens new memory."""

    def capability(self, feature):
        return Capability(State.WORKS)

    def _export_memory(self, tensor):
        return {}

    def _open_memory(self, handle):
        if not 0 < handle.size_bytes <= _MOST_SHARED_BYTES:
            raise DeviceError("there is no such memory")
        return self.allocate(handle.size_bytes)


def opening_handles_on(device):
    def device_of(_handle):  # A mock would keep the arguments of every call.
        return device

    return mock.patch.object(exports, "_device_of", device_of)


@functools.cache
def record_conversations():
    """The requests and the replies of each call, by its name, as if each had a connection of its own.

    The calls are a look-up, a store and a restore of `PROMPT`, a survey and a clear; and in `server` mode a
    share, a store and a restore.
    """
    heard, lasting, receive, conversations = [], [], wire.Wire.receive, {}
    send = wire.Wire.send

    def note_lasting(self, message):
        """Both ends of an engine's lasting connection are left out, as its pings come at any time."""
        if isinstance(message, p.Hello) and message.engine:
            lasting.append(self)
        return message

    def overhear(self, message, *rest):
        note_lasting(self, message)
        if not any(self is other for other in lasting):
            heard.append(message)
        send(self, message, *rest)

    def watch(self, *arguments):
        return note_lasting(self, receive(self, *arguments))

    def note(name, act):
        heard.clear()
        result = act()
        spoken = [_anonymous(one) for one in heard if not isinstance(one, p.Hello | p.Welcome)]
        requests = [one for one in spoken if isinstance(one, p.Request)]
        replies = [one for one in spoken if isinstance(one, p.Reply)]
        conversations[name] = [HELLO, *requests], [WELCOME, *replies]
        return result

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = load_settings({"memory_size": f"{POOL_BYTES}B", "disk_path": folder / "disk"})
        sidecar = Sidecar(path := folder / "socket", settings, None, share_opener(settings))
        stack.callback(sidecar.close)
        stack.enter_context(opening_handles_on(device := LoneDevice()))
        stack.enter_context(mock.patch.multiple(wire.Wire, send=overhear, receive=watch))
        operator = Target(load_settings({"server": path}), lambda _: None)
        with Rig(open_device("cpu"), blocks=BLOCKS, server=path) as rig:
            note("store", lambda: rig.store(PROMPT))
            rig.store(tokens_of(2, 6))  # So that part of the restore is from the disk.
            assert rig.cache.flush()
            note("lookup", lambda: rig.shard.lookup(PROMPT))
            note("restore", lambda: rig.restore(PROMPT))
            note("survey", lambda: operator.survey(check=True))
            note("clear", lambda: operator.clear(["memory", "disk"], "model"))
        with note("share", lambda: Rig(device, blocks=BLOCKS, server=path, transfer_mode="server")) as rig:
            tables = rig.allocate(PROMPT)
            note("run store", lambda: rig.shard.store(PROMPT, tables).result())
            note("run restore", lambda: rig.shard.restore(PROMPT, tables).result())
    return conversations


def _anonymous(message):
    """Without the number that differs in each process, so that a corpus can be run again."""
    field = {p.Share: "number", p.Run: "share"}.get(type(message))
    return msgspec.structs.replace(message, **{field: 1}) if field else message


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
        case bytes() if isinstance(body := _decoded(value), dict) and dice.random() < 0.9:
            return msgspec.msgpack.encode(_changed(body, dice))  # That of a `Share`, a `Run` or a `Ran`.
        case bytes():
            return dice.randbytes(dice.choice([len(value), len(value), 0, 4004, 4005]))
        case str():
            return dice.choice(
                [*_TYPES, "missing", "no_room", "memory", "disk", "remote", "model", "x" * 300]
            )
    return dice.choice(_ODD + _EDGES)


def _decoded(data):
    with contextlib.suppress(ValueError):
        return msgspec.msgpack.decode(data)
    return None
