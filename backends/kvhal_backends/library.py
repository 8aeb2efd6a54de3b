"""A vendor's C library, through ctypes. Its functions return a status, which is 0 for success."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

from kvhal.hal import DeviceError, UnavailableError


class StatusError(DeviceError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Library:
    """`explain` words a failed status. It runs on the thread that failed, so it may also clear it there."""

    def __init__(self, path: str, explain: Callable[[ctypes.CDLL, int], str] | None = None) -> None:
        try:
            self._functions = ctypes.CDLL(path)
        except OSError as error:
            raise UnavailableError(str(error)) from error
        self._name, self._explain = os.path.basename(path), explain

    @classmethod
    def in_use(cls, name: str, explain: Callable[[ctypes.CDLL, int], str]) -> "Library":
        """The copy that this process has loaded. Another one on the search path would not share its state."""
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            path = os.fsdecode(line.split(maxsplit=5)[-1])
            if os.path.basename(path).startswith(name):
                return cls(path, explain)
        raise UnavailableError(f"the torch plug-in did not load {name}; install it again")

    def has(self, function: str) -> bool:
        return hasattr(self._functions, function)

    def call(self, function: str, *arguments: object) -> None:
        """Releases the GIL. A plain int is a C int: wrap addresses and sizes in their ctypes."""
        if not self.has(function):
            raise DeviceError(f"{self._name} has no {function}; upgrade it")
        if status := getattr(self._functions, function)(*arguments):
            raise self.failure(function, status)

    def function(self, name: str) -> Callable[..., int] | None:
        return getattr(self._functions, name, None)

    def failure(self, name: str, status: int) -> StatusError:
        words = self._explain(self._functions, status).strip() if self._explain else ""
        return StatusError(f"{name} returned {status}" + (f": {words}" if words else ""), status)
