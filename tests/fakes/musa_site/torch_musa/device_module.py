"""The members of the fake `torch.musa`."""

from types import SimpleNamespace

from tests.fakes.switches import library
from tests.fakes.torch_device import native
from tests.fakes.torch_device.native import runtime


def raise_last_error():
    if status := library().musaGetLastError():
        raise RuntimeError(f"MUSA error: {status}, left behind by an earlier call")


def is_available():
    return device_count() > 0


def device_count():
    return runtime.device_count() if runtime.number(b"driver_version", 1) else 0


def current_device():
    return native.index_of()


def set_device(device):
    native.exchange_device(native.index_of(device))


def get_device_properties(device):
    found = native.properties(native.index_of(device))
    del found["uuid"]  # It comes with a later release.
    return SimpleNamespace(**found)


def mem_get_info(device=None):
    return native.memory_info(native.index_of(device))


def synchronize(device=None):
    runtime.synchronize_all()


def current_stream(device=None):
    index = native.index_of(device)
    return Stream(stream_id=native.current_stream_id(index), device_index=index)


def set_stream(stream):
    native.set_stream(stream.stream_id, stream.device_index)


def stream(stream):
    return StreamContext(stream)


class device:
    def __init__(self, device):
        self._index = native.index_of(device)

    def __enter__(self):
        self._previous = native.exchange_device(self._index)

    def __exit__(self, *_):
        native.exchange_device(self._previous)


_on_device = device


class StreamContext:
    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        self._previous = (current_stream(self._stream.device), current_stream())
        set_stream(self._stream)

    def __exit__(self, *_):
        for previous in self._previous:
            set_stream(previous)


class Stream(native.StreamBase):
    def __new__(cls, device=None, priority=0, **kwargs):
        with _on_device(device):
            return super().__new__(cls, priority=priority, **kwargs)

    @property
    def musa_stream(self):
        return self.stream_id

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event


class Event(native.EventBase):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, enable_timing, blocking, interprocess)

    @classmethod
    def from_ipc_handle(cls, device, handle):
        return super().from_ipc_handle(device, handle)

    def record(self, stream=None):
        super().record(stream or current_stream())

    def wait(self, stream=None):
        super().wait(stream or current_stream())

    def elapsed_time(self, end_event):
        return super().elapsed_time(end_event)
