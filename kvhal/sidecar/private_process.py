"""The process of an engine's own sidecar: how a rank starts it, and what it runs.

It has no file: its socket is in the abstract namespace and its pool is a memory file. It ends when the rank
that started it has let go and no other rank is connected, however they went.
"""

import contextlib
import dataclasses
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from kvhal.admin.messages import sendable
from kvhal.config import Settings
from kvhal.config.remote_url import RemoteUrl
from kvhal.errors import SetupError
from kvhal.forks import close_in_children
from kvhal.logs import show_logs
from kvhal.sidecar import protocol as p
from kvhal.sidecar.server import STOP_S, Sidecar
from kvhal.sidecar.wire import Wire
from kvhal.store.interface import WAIT_S

START_S = 900.0
"""Faulting in a large pool takes minutes."""
# The rank's own import path. With `-m`, files in the working folder would come before it.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class _Launch(p.Message):
    """It goes to the process's standard input, as a command line would show a password."""

    listener: int
    settings: bytes
    log_level: int
    cores: set[int]


def start(listener: socket.socket, settings: Settings) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Returns the serving process, and a socket to close to let go of it. Raises `SetupError`, `OSError`."""
    # A store needs neither of these, and they may hold bytes that are not text.
    encoded = msgspec.msgpack.encode(dataclasses.replace(settings, namespace="", sources={}), enc_hook=_bytes)
    # A rank may be bound to a few cores. Its parent has those of the whole engine.
    cores = os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid())
    launch = _Launch(listener.fileno(), encoded, int(logging.getLogger("kvhal").getEffectiveLevel()), cores)
    ours, theirs = map(close_in_children, socket.socketpair())
    with contextlib.ExitStack() as undo:
        wire = Wire(undo.enter_context(ours), msgspec.msgpack.Decoder(p.Done | p.Refusal))
        with theirs:
            command = [sys.executable, "-c", _PROGRAM, *sys.path]
            process = subprocess.Popen(command, stdin=theirs.fileno(), pass_fds=[listener.fileno()])
        undo.callback(process.wait)
        undo.callback(process.kill)
        wire.send(launch, START_S)
        if isinstance(reply := wire.receive(START_S), p.Refusal):
            raise SetupError(reply.reason)
        undo.pop_all()
    return process, ours


def main() -> None:
    # A signal to the engine's process group must leave its ranks time for their last saves.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    starter = Wire(socket.socket(fileno=0), msgspec.msgpack.Decoder(_Launch))
    launch: _Launch = starter.receive(None)
    os.sched_setaffinity(0, launch.cores)
    show_logs("WARNING")
    logging.getLogger("kvhal").setLevel(launch.log_level)
    settings = msgspec.msgpack.decode(
        launch.settings, type=Settings, dec_hook=lambda kind, data: kind(os.fsdecode(data))
    )
    try:
        sidecar = Sidecar(socket.socket(fileno=launch.listener), settings)
    except SetupError as error:
        starter.send(p.Refusal(sendable(error)), None)
        return
    with contextlib.suppress(OSError):
        starter.send(p.Done(), None)
        starter.receive(None)
    while sidecar.state.engines:
        time.sleep(WAIT_S)
    signal.alarm(int(STOP_S))  # It ends the process, whatever the tiers do.
    sidecar.close()


def _bytes(value: Path | RemoteUrl) -> bytes:
    return os.fsencode(value.with_secrets() if isinstance(value, RemoteUrl) else value)
