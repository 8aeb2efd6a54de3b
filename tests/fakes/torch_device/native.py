"""The fake runtime's streams, events and memory, in the shape of a torch device's native half."""

import ctypes
import functools
import itertools
import os
import threading
import uuid
from ctypes import c_bool, c_char_p, c_float, c_int, c_long, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.fakes.switches import library

HANDLE_BYTES = 64
KERNEL = ctypes.CFUNCTYPE(None, c_long)
_STREAM_POOL = 32
# The result, then the arguments, of each function of exports.cpp.
_SIGNATURES = {
    "enter": (c_int, c_char_p),
    "number": (c_long, c_char_p, c_long),
    "device_count": (c_int,),
    "card_of": (c_int, c_int),
    "total_bytes": (c_size_t,),
    "free_bytes": (c_size_t, c_int),
    "create_stream": (c_void_p, c_int),
    "default_stream": (c_void_p, c_int),
    "query_stream": (c_bool, c_void_p),
    "synchronize_stream": (None, c_void_p),
    "synchronize_all": (None,),
    "launch": (None, c_void_p, KERNEL, c_long),
    "copy": (c_bool, c_void_p, c_void_p, c_size_t, c_void_p),
    "create_event": (c_void_p, c_bool),
    "destroy_event": (None, c_void_p),
    "record": (None, c_void_p, c_void_p),
    "wait": (None, c_void_p, c_void_p),
    "query_event": (c_bool, c_void_p),
    "synchronize_event": (None, c_void_p),
    "milliseconds_between": (c_float, c_void_p, c_void_p),
    "export_event": (c_bool, c_void_p, c_char_p),
    "open_event": (c_void_p, c_char_p),
    "allocate": (c_void_p, c_int, c_size_t),
    "open_memory": (c_void_p, c_int, c_char_p),
    "export_memory": (c_bool, c_void_p, c_char_p),
    "create_block": (c_void_p, c_void_p, c_void_p),
    "free_block": (None, c_void_p),
}


def _bind(name, result, *arguments):
    function = library()[f"fake_{name}"]
    function.restype, function.argtypes = result, arguments
    return function


runtime = SimpleNamespace(**{name: _bind(name, *types) for name, types in _SIGNATURES.items()})
tensors = ctypes.PyDLL(str(Path(os.environ["FAKE_LIBRARY"]).with_name("libtensors.so")))
tensors.move_to_device.argtypes = (c_void_p, c_char_p, c_void_p, c_size_t, c_void_p, c_void_p)

state = SimpleNamespace(device_type=None, kernel_fault=None)
_thread = threading.local()
_pools = {}


def enter(name):
    """Count a call, and fail it if the switch fail_<name> says so or a kernel has failed."""
    if status := runtime.enter(name.encode()):
        raise RuntimeError(f"{state.device_type} error {status} in {name}")
    if state.kernel_fault is not None:
        raise RuntimeError(f"{state.device_type} error: a kernel failed: {state.kernel_fault}")


def index_of(device=None):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return tensors.get_device() if index is None else index


def exchange_device(index):
    previous = tensors.get_device()
    if index >= runtime.device_count():
        raise RuntimeError(f"{state.device_type} error: invalid device ordinal")
    if index >= 0:
        tensors.set_device(index)
    return previous


def current_stream_id(index):
    """A stream's id is its handle."""
    return vars(_thread).get(index) or runtime.default_stream(index)


def set_stream(stream_id, device_index):
    exchange_device(device_index)
    vars(_thread)[device_index] = stream_id


def properties(index):
    return {
        "name": f"Fake {state.device_type.upper()} device",
        "major": 9,
        "minor": 0,
        "multi_processor_count": 16,
        "is_integrated": runtime.number(b"integrated", 0),
        "total_memory": runtime.total_bytes(),
        "uuid": uuid.UUID(bytes=bytes([0x10 + runtime.card_of(index)]) * 16),
    }


def memory_info(index):
    enter("mem_get_info")
    return runtime.free_bytes(index), runtime.total_bytes()


class StreamBase:
    def __new__(cls, priority=0, stream_id=0, device_index=0, device_type=0):
        self = super().__new__(cls)
        if not stream_id:
            device_index = index_of()
            if (key := (device_index, priority)) not in _pools:
                _pools[key] = itertools.cycle(
                    [runtime.create_stream(device_index) for _ in range(_STREAM_POOL)]
                )
            stream_id = next(_pools[key])
        self.stream_id, self.device_index, self.device_type = stream_id, device_index, device_type
        self.priority, self.device = priority, torch.device(state.device_type, device_index)
        return self

    def __eq__(self, other):
        return self.stream_id == other.stream_id

    def __hash__(self):
        return self.stream_id

    def query(self):
        enter("stream_query")
        return runtime.query_stream(self.stream_id)

    def synchronize(self):
        runtime.synchronize_stream(self.stream_id)
        enter("stream_synchronize")


class EventBase:
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        if enable_timing and interprocess:
            raise RuntimeError("an event cannot be both timed and shared")
        self = super().__new__(cls)
        self._handle, self._timed, self.device = runtime.create_event(interprocess), enable_timing, None
        self._destroy = functools.partial(runtime.destroy_event, self._handle)
        return self

    def __del__(self):
        self._destroy()

    @classmethod
    def from_ipc_handle(cls, device, ipc_handle):
        if not isinstance(device, torch.device) or len(ipc_handle) != HANDLE_BYTES:
            raise RuntimeError(f"from_ipc_handle takes a torch.device and {HANDLE_BYTES} bytes")
        if not (handle := runtime.open_event(ipc_handle)):
            raise RuntimeError(f"{state.device_type} error: invalid resource handle")
        self = object.__new__(cls)
        self._handle, self._timed, self.device = handle, False, device
        self._destroy = functools.partial(runtime.destroy_event, handle)
        return self

    def record(self, stream):
        enter("event_record")
        self.device = self.device or stream.device
        if self.device != stream.device:
            raise RuntimeError(f"Event device {self.device} does not match the stream's {stream.device}")
        runtime.record(self._handle, stream.stream_id)

    def wait(self, stream):
        enter("event_wait")
        runtime.wait(stream.stream_id, self._handle)

    def query(self):
        done = runtime.query_event(self._handle)
        enter("event_query")
        return done

    def synchronize(self):
        runtime.synchronize_event(self._handle)
        enter("event_synchronize")

    def elapsed_time(self, other):
        if not all(event._timed and event.device and event.query() for event in (self, other)):
            raise RuntimeError("both events must be timed, recorded and complete")
        return runtime.milliseconds_between(self._handle, other._handle)

    def ipc_handle(self):
        enter("event_ipc_handle")
        self.device = self.device or torch.device(state.device_type, index_of())
        if not runtime.export_event(self._handle, handle := ctypes.create_string_buffer(HANDLE_BYTES)):
            raise RuntimeError(f"{state.device_type} error: invalid argument")
        return handle.raw
