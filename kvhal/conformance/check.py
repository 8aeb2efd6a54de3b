"""What a check is, and the context that it runs in.

Device memory is filled and read only by `Stream.copy`, so the checks run where there is no compute operator.
"""

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from kvhal.conformance.assertions import CheckError
from kvhal.conformance.peer import Peer
from kvhal.hal import Device, DeviceError, Feature, HostMemory, Stream
from kvhal.hal.tuning import best_seconds
from kvhal.workers import Workers

T = TypeVar("T")

_BUSY_S = 0.04
_BALLAST_BYTES = 32 << 20
_MOST_BALLAST_COPIES = 512  # A driver blocks the caller once about a thousand operations are queued.


class Context:
    """The device under test, and the streams and memory that one check has taken from it."""

    kernel: Any
    """The copy kernel or hash kernel under test, if the check is of one."""
    peer: Peer
    """The second process of the IPC checks. Only the suite's own process has one."""

    def __init__(self, device: Device, timeout_s: float, seed: str) -> None:
        self.device = device
        self.timeout_s = timeout_s
        self.random = random.Random(seed)
        self._streams: list[Stream] = []
        self._held: list[HostMemory | torch.Tensor] = []
        self._ballast: tuple[torch.Tensor, torch.Tensor, float] | None = None

    def stream(self, *, high_priority: bool = False) -> Stream:
        self._streams.append(stream := self.device.create_stream(high_priority=high_priority))
        return stream

    def blank_host(self, size_bytes: int, *, segment_bytes: int | None = None) -> HostMemory:
        self._held.append(host := self.device.allocate_host(size_bytes, segment_bytes=segment_bytes))
        return host

    def host(self, data: bytes | bytearray, *, segment_bytes: int | None = None) -> HostMemory:
        host = self.blank_host(len(data), segment_bytes=segment_bytes)
        host.view[:] = data
        return host

    def memory(self, data: bytes, *, shareable: bool = False) -> torch.Tensor:
        """Device memory that holds `data` by the time this returns."""
        self._held.append(memory := self.device.allocate(len(data), shareable=shareable))
        self.write(memory, data)
        return memory

    def write(self, memory: torch.Tensor, data: bytes) -> None:
        with self.device.create_stream() as stream, self.device.allocate_host(len(data)) as host:
            host.view[:] = data
            stream.copy(memory, host.tensor)
            stream.synchronize(self.timeout_s)

    def read(self, memory: torch.Tensor) -> bytes:
        with self.device.create_stream() as stream, self.device.allocate_host(memory.nbytes) as host:
            stream.copy(host.tensor, memory)
            stream.synchronize(self.timeout_s)
            return bytes(host.view)

    def occupy(self, stream: Stream, seconds: float = _BUSY_S) -> None:
        """Queue work that lasts about that long, so that whatever ought to wait for it and does not shows.

        Allocate first: pinning or unpinning memory may wait for the whole device.
        """
        caller: int | None = threading.get_ident()
        called_at_once = False

        def sleep_unless_called_at_once() -> None:
            nonlocal called_at_once
            if threading.get_ident() == caller:
                called_at_once = True
            else:
                time.sleep(seconds)

        stream.submit(sleep_unless_called_at_once)
        caller = None
        if called_at_once:  # An accelerator: only device work can fill its stream.
            target, source, copy_s = self._ballast = self._ballast or self._weigh_ballast()
            for _ in range(min(math.ceil(seconds / copy_s), _MOST_BALLAST_COPIES)):
                stream.copy(target, source)

    def busy_streams(self, otherwise: str) -> Iterator[Stream]:
        """Ever busier streams, for what can be seen only while work is pending. Leave the loop on seeing it.

        One try is not enough, since a loaded host may be slower than the work that it queued.
        """
        for tries in range(4):
            self.occupy(stream := self.stream(), _BUSY_S * 3**tries)
            yield stream
        raise CheckError(otherwise)

    def close(self) -> None:
        """Let all work end before the memory that it uses goes."""
        for stream in self._streams:
            with stream, contextlib.suppress(DeviceError):
                stream.synchronize(self.timeout_s)
        for held in self._held:
            if isinstance(held, HostMemory):
                held.close()
        self._streams, self._held, self._ballast = [], [], None

    def _weigh_ballast(self) -> tuple[torch.Tensor, torch.Tensor, float]:
        """The target and the source of a large copy, and the seconds that it takes."""
        source, target = self.blank_host(_BALLAST_BYTES).tensor, self.device.allocate(_BALLAST_BYTES)
        stream = self.stream()
        return target, source, best_seconds(lambda: stream.copy(target, source), stream, self.timeout_s)


@dataclass(frozen=True)
class Check:
    body: Callable[[Context], None]
    needs: tuple[Feature, ...]
    probed: bool
    """Whether it is one of the few checks that `kvhal probe` runs."""

    @property
    def name(self) -> str:
        return f"{self.body.__module__.rpartition('.')[2]}.{self.body.__name__}"


def check(*needs: Feature, probed: bool = False) -> Callable[[Callable[[Context], None]], Check]:
    return lambda body: Check(body, needs, probed)


def in_thread(work: Callable[[], T]) -> "Future[T]":
    """Unlike an executor's, this thread does not keep the process alive if a driver call never returns."""
    with contextlib.closing(Workers("kvhal-check", 1)) as workers:
        return workers.submit(work)
