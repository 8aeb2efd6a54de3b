"""Streams run work in order and apart from the caller; events mark a point in a stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from types import TracebackType
from typing import TYPE_CHECKING

import torch

from kvhal.hal.errors import WaitTimeoutError

if TYPE_CHECKING:
    from kvhal.hal.device import Device


class Event(ABC):
    """Completes when the work queued before its latest `Stream.record` has ended.

    One that was never recorded is complete. If that work failed, `done` and `wait` raise
    `DeviceError`, and by then none of it is still running. Any thread may query or wait.
    """

    def __init__(self, device: "Device", *, timing: bool = False, shareable: bool = False) -> None:
        self.device = device
        self.timing = timing
        self.shareable = shareable
        self.imported = False
        """Opened from a handle: only the process that created an event records it."""

    @abstractmethod
    def done(self) -> bool:
        """Never blocks."""

    def wait(self, timeout_s: float | None = None) -> None:
        """Block the calling thread. A time-out raises `WaitTimeoutError` and cancels nothing."""
        if timeout_s is not None and not timeout_s >= 0:
            raise ValueError(f"timeout_s is {timeout_s}; give seconds from 0 up, or None to wait for ever")
        if not self._wait(timeout_s):
            raise WaitTimeoutError(f"work on {self.device} did not end in {timeout_s} s and is still queued")

    def seconds_since(self, start: "Event") -> float:
        """The device's time from `start` to this event. Both must be timed, recorded and complete."""
        if not (self.timing and start.timing):
            raise ValueError("only timed events can be compared; create both with timing=True")
        if start.device is not self.device:
            raise ValueError(f"the events are on {start.device} and {self.device}; time one device at once")
        if not (self.done() and start.done()):
            raise ValueError("an event has not completed; wait for both before comparing them")
        return self._seconds_since(start)

    @abstractmethod
    def _wait(self, timeout_s: float | None) -> bool:
        """False on a time-out. Must release the GIL."""

    def _seconds_since(self, start: "Event") -> float:
        """For a backend that offers timing. Raises `ValueError` if either was never recorded."""
        raise self.device._unwritten("Event._seconds_since")


class Stream(ABC):
    """Work runs in the order it was queued. Two streams are unordered unless one waits for the other.

    A failure surfaces on the next event recorded, and reaches any stream that waits for that event.
    Work queued between the two may be skipped. Queue from one thread at a time.
    """

    takes_every_core = False
    """Whether a kernel that runs on the CPU may use more threads than torch does, as someone waits for it."""

    def __init__(self, device: "Device") -> None:
        self.device = device
        self._closed = False

    def submit(self, work: Callable[[], object]) -> None:
        """Call `work` so that the torch operations or launches it issues are ordered on this stream.

        An accelerator calls it at once with the stream current; the CPU calls it later, on the stream's
        thread. The stream keeps `work`, and so all that it refers to, alive until its operations end.
        """
        self._require_open()
        self._submit(work)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queue a copy of bytes between two contiguous tensors, each on this device or on the host."""
        for role, tensor in (("target", target), ("source", source)):
            if not tensor.is_contiguous():
                raise ValueError(
                    f"the {role} has strides {tensor.stride()}; use a CopyPlan for strided bytes"
                )
            if tensor.device.type != "cpu" and not self.device.owns(tensor):
                raise ValueError(f"the {role} is on {tensor.device}; use a stream of that device")
        if target.nbytes != source.nbytes:
            raise ValueError(
                f"the target has {target.nbytes} bytes and the source {source.nbytes}; slice one"
            )
        if not target.nbytes:
            return
        into, out_of = _as_bytes(target), _as_bytes(source)
        cuts = {0, into.nbytes}
        for tensor in (into, out_of):
            if tensor.device.type == "cpu":
                cuts.update(self.device.host_cuts(tensor.data_ptr(), tensor.nbytes))

        def work() -> None:
            for start, end in pairwise(sorted(cuts)):
                into[start:end].copy_(out_of[start:end], non_blocking=True)

        self.submit(work)

    def record(self, event: Event | None = None) -> Event:
        """Mark the work queued so far, with `event` or a new one. Earlier waits keep their earlier mark."""
        self._require_open()
        if event is None:
            event = self.device.create_event()
        self._require_own(event)
        if event.imported:
            raise ValueError("an event opened from a handle cannot be recorded; export one from this side")
        self._record(event)
        return event

    def wait(self, event: Event) -> None:
        """Hold later work on this stream until `event`'s latest record completes."""
        self._require_open()
        self._require_own(event)
        self._wait(event)

    def synchronize(self, timeout_s: float | None = None) -> None:
        """Block the calling thread until the work queued so far has ended."""
        self.record().wait(timeout_s)

    def native_handle(self) -> int:
        """The driver's name for this stream, or 0 where it has none.

        Read it inside `submit`, just before each driver call, and never keep it: on some platforms the
        read is what orders that call after earlier torch operations.
        """
        return 0

    def close(self) -> None:
        """Take no more work. What is queued still runs."""
        self._closed = True

    def __enter__(self) -> "Stream":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(f"this stream of {self.device} is closed; create another")

    def _require_own(self, event: Event) -> None:
        if event.device is not self.device:
            raise ValueError(
                f"the event is on {event.device} and the stream on {self.device}; wait for it on the host"
            )

    @abstractmethod
    def _submit(self, work: Callable[[], object]) -> None:
        """An exception from `work` is not raised here: it surfaces on the next event."""

    @abstractmethod
    def _record(self, event: Event) -> None: ...

    @abstractmethod
    def _wait(self, event: Event) -> None: ...


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().view(-1)
    # A lone element counts as contiguous whatever its stride, but cannot be seen as bytes with that stride.
    return (flat if flat.stride(0) == 1 else flat.as_strided((1,), (1,))).view(torch.uint8)
