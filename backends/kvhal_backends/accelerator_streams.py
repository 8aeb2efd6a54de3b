"""The HAL's streams and events on those of a torch device module.

A vendor's event says only that work has ended. A `Mark` adds whether queueing that work failed.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from kvhal.hal import Device, DeviceError, Event, HalError, OutOfMemoryError, Stream, Token
from kvhal_backends.host_ipc import SharedSignal

# torch hands out streams from a pool of this many in turn, so two new ones may be the same.
_STREAM_POOL = 32
# No vendor module has a wait with a time-out, so a wait polls. It sleeps for a share of the time that it has
# waited, which bounds both the latency that it adds and how often it takes the GIL.
_POLL_SHARE = 1 / 32
_LONGEST_POLL_S = 0.0005
# Asking whether a stream is idle can stop the model's thread until a plug-in has handed over all its work.
_LOSS_CHECK_S = 0.5


class Mark:
    """One record. It has a vendor event to itself, so a later record cannot move an earlier wait.

    If the record was refused or lost there is no event, and the mark is reached when its stream is idle.
    """

    def __init__(self, stream: Any, event: Any, error: Exception | None) -> None:
        self.stream, self.event, self.error = stream, event, error
        self._checked_s, self._seen_idle = time.monotonic(), False

    def reached(self) -> bool:
        event = self.event
        return bool((self.stream if event is None else event).query())

    def poll(self) -> bool:
        """As `reached`, but now and then it also looks whether the record was lost.

        After a fault, a plug-in that queues work on the host raises once, in any thread, and from then on
        drops work and records in silence. What shows it is an idle stream whose event stays pending.
        """
        if self.reached():
            return True
        if self.event is not None and time.monotonic() - self._checked_s > _LOSS_CHECK_S:
            self._checked_s = time.monotonic()
            try:
                if self._seen_idle and not self.reached():
                    raise DeviceError("it was dropped after an earlier fault; restart the process")
                self._seen_idle = self._seen_idle or self.stream.query()
            except RuntimeError as error:
                self.error, self.event = self.error or error, None
        return False


class InFlight:
    """Keeps submitted work, and all that it refers to, alive until the device is past it."""

    def __init__(self) -> None:
        self._queues: dict[int, deque[tuple[Mark, object]]] = {}
        self._lock = threading.RLock()  # A finalizer may use the device while this thread holds it.

    def add(self, mark: Mark, work: object) -> None:
        with self._lock:
            self._queues.setdefault(mark.stream.stream_id, deque()).append((mark, work))

    def release_ended(self) -> None:
        ended = []  # Dropped after the lock is, as freeing memory may block.
        with self._lock:
            for queue in list(self._queues.values()):
                try:
                    while queue and queue[0][0].reached():
                        ended.append(queue.popleft())
                except RuntimeError:
                    continue  # That stream's own events report its fault. Its memory stays out of use.


class AcceleratorEvent(Event):
    device: "StreamDevice"

    def __init__(self, device: "StreamDevice", *, timing: bool = False, shareable: bool = False) -> None:
        super().__init__(device, timing=timing, shareable=shareable)
        self.mark: Mark | None = None

    def hold_back(self, stream: Any) -> Exception | None:
        """Make a vendor stream wait for the latest record, and give that record's failure."""
        if (mark := self.mark) is None:
            return None
        if (event := mark.event) is None:
            stream.wait_stream(mark.stream)
        else:
            stream.wait_event(event)
        return mark.error

    def _wait(self, timeout_s: float | None) -> bool:
        if (mark := self.mark) is None:
            return True
        if not self._poll(mark.poll, timeout_s):
            return False
        if mark.error is not None:
            kind = OutOfMemoryError if isinstance(mark.error, torch.OutOfMemoryError) else DeviceError
            raise kind(f"work on a stream of {self.device} failed: {mark.error}") from mark.error
        return True

    def _poll(self, reached: Callable[[], bool], timeout_s: float | None) -> bool:
        started = time.monotonic()
        with self.device.calling("finish its work"):
            while not reached():
                waited = time.monotonic() - started
                if timeout_s is not None and waited >= timeout_s:
                    return False
                time.sleep(min(waited * _POLL_SHARE, _LONGEST_POLL_S))
            self.device.in_flight.release_ended()
        return True

    def _seconds_since(self, start: Event) -> float:
        assert isinstance(start, AcceleratorEvent)
        if self.mark is None or start.mark is None:
            raise ValueError("an event was never recorded; record both before comparing them")
        with self.device.calling("time two events"):
            return float(start.mark.event.elapsed_time(self.mark.event)) / 1000


class ExportedEvent(AcceleratorEvent):
    """Other processes learn from a vendor event that work has ended, and from a signal that it failed."""

    def __init__(self, device: "StreamDevice") -> None:
        super().__init__(device, shareable=True)
        self._signal = SharedSignal.create()
        self._shared = device.api.Event(interprocess=True)
        self.token: Token = {**self._signal.memory.token, "event": self._shared.ipc_handle().hex()}

    def publish(self, mark: Mark) -> None:
        error, announce = mark.error, self._signal.begin()
        try:
            self._shared.record(mark.stream)
            self.device.flush(mark.stream)
        except RuntimeError as refusal:
            error = error or refusal
        announce(error)


class ImportedEvent(AcceleratorEvent):
    """Vendors disagree on whether an event that was never recorded is complete, so the signal decides."""

    def __init__(self, device: "StreamDevice", token: Token) -> None:
        super().__init__(device, shareable=True)
        self._signal = SharedSignal.open(token)
        handle = bytes.fromhex(str(token["event"]))
        self._shared = device.api.Event.from_ipc_handle(device.torch_device, handle)

    def hold_back(self, stream: Any) -> Exception | None:
        if self._signal.ever_recorded:
            try:
                self._signal.latest()(None)
            finally:
                stream.wait_event(self._shared)
        return None

    def _wait(self, timeout_s: float | None) -> bool:
        if not self._signal.ever_recorded:
            return True
        announced = self._signal.latest()

        def reached() -> bool:
            # Until a record is announced, the vendor event may still stand for the one before it.
            with suppress(DeviceError):  # A failure is raised below, once the work has ended.
                if not announced(0):
                    return False
            exported = self._signal.memory.still_exported()
            if not (ended := bool(self._shared.query())) and not exported:
                raise DeviceError("the process that recorded the event ended before its work did")
            return ended

        return self._poll(reached, timeout_s) and announced(0)


class AcceleratorStream(Stream):
    device: "StreamDevice"

    def __init__(self, device: "StreamDevice", native: Any) -> None:
        super().__init__(device)
        self.native = native
        self._error: Exception | None = None

    def native_handle(self) -> int:
        return self.device.raw_stream(self.native)

    def _submit(self, work: Callable[[], object]) -> None:
        def call() -> None:
            self.device.in_flight.release_ended()
            # Inference mode is per thread, and tensors made under it can be written only under it.
            with self.device.api.stream(self.native), torch.inference_mode():
                work()

        if self._error is None:
            self._attempt(call)
            self.device.in_flight.add(self._mark(timing=False), work)

    def _record(self, event: Event) -> None:
        assert isinstance(event, AcceleratorEvent)
        mark = event.mark = self._mark(timing=event.timing)
        self._error = None
        if isinstance(event, ExportedEvent):
            self._attempt(lambda: event.publish(mark))

    def _wait(self, event: Event) -> None:
        assert isinstance(event, AcceleratorEvent)
        inherited = self._attempt(lambda: event.hold_back(self.native))
        self._error = self._error or inherited

    def _mark(self, *, timing: bool) -> Mark:
        event = self._attempt(lambda: self.native.record_event(self.device.api.Event(enable_timing=timing)))
        return Mark(self.native, event, self._error)

    def _attempt(self, step: Callable[[], Any]) -> Any:
        """The result of `step`, or None after keeping its failure for the next event."""
        try:
            with self.device.current():
                return step()
        except Exception as error:  # noqa: BLE001 - it surfaces on the next event
            self._error = self._error or error
            return None


class StreamDevice(Device):
    """The part of an accelerator that its streams and events use: the device module, and calls into it."""

    def _attach(self, index: int, api: Any) -> None:
        """Call it before `Device.__init__`, as describing the device already takes calls into the module."""
        self.index, self.api = index, api
        self.in_flight = InFlight()
        self._streams: weakref.WeakSet[AcceleratorStream] = weakref.WeakSet()
        self._thread = threading.local()
        self._compute_streams: set[int] = set()
        """The id of each stream that has been some thread's current one."""

    def create_stream(self, *, high_priority: bool = False) -> Stream:
        with self.calling("create a stream"):
            busy = [stream.native for stream in list(self._streams) if not stream._closed]
            taken = {native.stream_id for native in (*busy, self.api.current_stream(self.index))}
            taken |= self._compute_streams
            for _ in range(_STREAM_POOL):
                native = self.api.Stream(self.index, priority=-1 if high_priority else 0)
                if native.stream_id not in taken:
                    break
        self._streams.add(stream := AcceleratorStream(self, native))
        return stream

    def current_stream(self) -> Stream:
        with self.calling("name its current stream"):
            native = self.api.current_stream(self.index)
        self._compute_streams.add(native.stream_id)
        # The same object each time, as it holds a failure until the next event.
        known: dict[int, AcceleratorStream] = vars(self._thread).setdefault("streams", {})
        if (stream := known.get(native.stream_id)) is None or stream._closed:
            stream = known[native.stream_id] = AcceleratorStream(self, native)
        return stream

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the calling thread's device, for torch and for direct calls to the driver alike."""
        with self.api.device(self.index):
            yield

    @contextmanager
    def calling(self, action: str) -> Iterator[None]:
        """As `current`, with the vendor's errors turned into the HAL's."""
        try:
            with self.current():
                yield
        except HalError:
            raise
        except (RuntimeError, AssertionError, OSError) as error:
            kind = OutOfMemoryError if isinstance(error, torch.OutOfMemoryError) else DeviceError
            raise kind(f"{self} could not {action}: {error}") from error

    def raw_stream(self, native: Any) -> int:
        return int(getattr(native, f"{self.torch_type}_stream"))

    def flush(self, native: Any) -> None:
        """Hand the driver whatever the plug-in still holds for a stream. Raises if that failed."""

    def _create_event(self, timing: bool, shareable: bool) -> Event:
        if not shareable:
            return AcceleratorEvent(self, timing=timing)
        with self.calling("create a shareable event"):
            return ExportedEvent(self)
