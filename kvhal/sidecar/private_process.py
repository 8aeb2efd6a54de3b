"""The process of an engine's own sidecar. Its standard input is a socket to the rank that started it."""

import contextlib
import logging
import os
import signal
import socket
import time
from pathlib import Path

import msgspec

from kvhal.admin.messages import sendable
from kvhal.config import Settings
from kvhal.config.remote_url import RemoteUrl
from kvhal.errors import SetupError
from kvhal.logs import show_logs
from kvhal.sidecar import protocol as p
from kvhal.sidecar.server import STOP_S, Sidecar
from kvhal.sidecar.wire import Wire
from kvhal.store.interface import WAIT_S


class Launch(p.Message):
    """The settings come by message, as a command line would show a password."""

    listener: int
    log_level: str
    cores: set[int]
    memory_size: int | None
    disk_path: list[bytes]
    disk_size: int | None
    disk_direct: bool
    remote_url: bytes | None
    timeout: float

    @classmethod
    def of(cls, settings: Settings, listener: int) -> "Launch":
        level = logging.getLevelName(logging.getLogger("kvhal").getEffectiveLevel())
        # A rank may be bound to a few cores. Its parent has those of the whole engine.
        cores = os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid())
        return cls(
            listener,
            level,
            cores,
            settings.memory_size,
            list(map(os.fsencode, settings.disk_path)),
            settings.disk_size,
            settings.disk_direct,
            os.fsencode(settings.remote_url.with_secrets()) if settings.remote_url else None,
            settings.timeout,
        )

    def settings(self) -> Settings:
        folders = tuple(Path(os.fsdecode(folder)) for folder in self.disk_path)
        url = RemoteUrl(os.fsdecode(self.remote_url)) if self.remote_url else None
        return Settings(
            self.memory_size, folders, self.disk_size, self.disk_direct, url, timeout=self.timeout
        )


def main() -> None:
    # A signal to the engine's process group must leave its ranks time for their last saves.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    channel = Wire(socket.socket(fileno=0), msgspec.msgpack.Decoder(Launch))
    launch: Launch = channel.receive(None)
    os.sched_setaffinity(0, launch.cores)
    show_logs(launch.log_level if hasattr(logging, launch.log_level) else "WARNING")
    try:
        sidecar = Sidecar(socket.socket(fileno=launch.listener), launch.settings())
    except SetupError as error:
        channel.send(p.Refusal(sendable(error)), None)
        return
    with contextlib.suppress(OSError):
        channel.send(p.Done(), None)
        channel.receive(None)
    while sidecar.state.engines:
        time.sleep(WAIT_S)
    signal.alarm(int(STOP_S))  # It ends the process, whatever the tiers do.
    sidecar.close()


if __name__ == "__main__":
    main()
