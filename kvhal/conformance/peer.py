"""The second process of the IPC checks. It talks JSON lines over a socket pair."""

import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

import msgspec

from kvhal.conformance.assertions import CheckError, describe
from kvhal.hal import Device, HalError

T = TypeVar("T")

# It takes this process's import path, so that it loads the same backend whatever the working folder holds.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from kvhal.conformance import ipc; ipc.serve(int(sys.argv[1]))"
)
# Loading torch and a vendor's runtime from a cold disk takes far longer than any wait for the device.
_START_S = 90.0
_EXIT_S = 5.0


class Request(msgspec.Struct):
    side: str
    platform: str
    index: int
    timeout_s: float


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._lines = connection.makefile("rb")

    def send(self, value: object = None, *, error: str | None = None) -> None:
        self.connection.sendall(msgspec.json.encode({"value": value, "error": error}) + b"\n")

    def receive(self, kind: type[T]) -> T:
        if not (line := self._lines.readline()):
            raise ConnectionResetError("the other process ended")
        message = msgspec.json.decode(line)
        if (error := message.get("error")) is not None:
            raise CheckError(f"in the other process: {error}")
        return msgspec.convert(message["value"], kind)

    def pause(self) -> None:
        """Wait for the other side's `send()`."""
        self.receive(type(None))

    def close(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # Wakes a thread that is still reading.
        self._lines.close()
        self.connection.close()


class Peer:
    """Started on first use, and again after `close`. It serves every device, as loading torch is slow."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._channel: Channel | None = None

    def converse(self, device: Device, timeout_s: float, here: Callable[[Channel], None], there: str) -> None:
        """Run one side of a conversation in this process, and the one named `there` in the peer."""
        channel = self._channel = self._channel or self._start()
        channel.connection.settimeout(max(_START_S, timeout_s))
        try:
            channel.send(Request(there, device.platform, device.index, timeout_s))
            channel.pause()  # It has opened the device.
            channel.connection.settimeout(timeout_s)
            here(channel)
            channel.pause()
        except (ConnectionError, TimeoutError) as error:
            cause = describe(error)
            if isinstance(error, TimeoutError) and not isinstance(error, HalError):
                cause = f"the other process was silent for {channel.connection.gettimeout():g} s"
            self._output.seek(0)
            last_words = self._output.read().decode(errors="replace").strip().splitlines()[-3:]
            raise CheckError("; ".join([cause, *last_words])) from error

    def close(self) -> None:
        self._channel = None
        self._resources.close()

    def _start(self) -> Channel:
        self._output = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
            )
            self._resources.callback(_reap, process)
            return self._resources.enter_context(closing(Channel(ours.dup())))


def _reap(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.wait(_EXIT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait(_EXIT_S)
