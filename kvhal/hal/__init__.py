"""The hardware abstraction layer: one API for memory, streams, events, IPC and copies on any device.

Design choices:
- Device memory is a `torch.Tensor`; everything else a vendor offers sits behind `Device`, `Stream`
  and `Event`. Their public methods check arguments and word the errors; a backend fills in the hooks.
- There is one paged copy, on opaque bytes: a `CopyPlan`, checked once, which a `Copier` hands to a `Kernel`.
- What a device cannot do is data (`Capability`), never a test of its vendor's name.
- Backends and kernels are found through entry points. Importing does no device work.
"""

from kvhal.hal.capability import Capability, Evidence, Feature, State
from kvhal.hal.copier import Copier
from kvhal.hal.device import Device, DeviceInfo, Event, Stream
from kvhal.hal.errors import DeviceError, HalError, OutOfMemoryError, UnavailableError, WaitTimeoutError
from kvhal.hal.host import HostMemory
from kvhal.hal.ipc import EventHandle, MemoryHandle, Token
from kvhal.hal.kernel import Kernel
from kvhal.hal.loader import kernel_names, load_kernel
from kvhal.hal.pages import Pages, PageTable
from kvhal.hal.plan import SKIP, CopyPlan, Direction
from kvhal.hal.registry import device_of, open_device, platforms

__all__ = [
    "SKIP",
    "Capability",
    "Copier",
    "CopyPlan",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "Direction",
    "Event",
    "EventHandle",
    "Evidence",
    "Feature",
    "HalError",
    "HostMemory",
    "Kernel",
    "MemoryHandle",
    "OutOfMemoryError",
    "PageTable",
    "Pages",
    "State",
    "Stream",
    "Token",
    "UnavailableError",
    "WaitTimeoutError",
    "device_of",
    "kernel_names",
    "load_kernel",
    "open_device",
    "platforms",
]
