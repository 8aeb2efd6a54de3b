"""Moore Threads GPUs, through torch_musa and the runtime that it loads."""

import ctypes
import functools
import importlib
from collections.abc import Mapping
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from typing import Any, ClassVar

import torch

from kvhal.hal import DeviceError, Evidence, Feature, HalError
from kvhal_backends.accelerator import Accelerator
from kvhal_backends.library import Library

_MAPPED = 2


class MusaDevice(Accelerator):
    platform = "musa"
    torch_type = "musa"
    evidence = Evidence.NAMES_ONLY
    plugin = "torch_musa"
    install_hint = "get the MUSA SDK, and the torch_musa for this torch, from Moore Threads"
    visible_variable = "MUSA_VISIBLE_DEVICES"
    device_files = ("/dev/mtgpu", "/dev/dri/")
    needs: ClassVar[Mapping[Feature, str]] = {
        Feature.MEMORY_IPC: "torch_musa 2.7.1",
        Feature.EVENT_IPC: "torch_musa 2.7.1",
    }

    def driver(self) -> Library:
        return _runtime()

    @classmethod
    def _driver_fault(cls) -> str | None:
        with suppress(HalError):
            if _driver_version():
                return None
        return "no MUSA driver answers; install one, or give the container MTHREADS_VISIBLE_DEVICES=all"

    def _versions(self, properties: Any) -> Mapping[str, str]:
        versions = {
            "torch_musa": str(importlib.import_module(self.plugin).__version__),
            "musa": str(torch.version.musa),  # type: ignore[attr-defined]
            "architecture": f"mp_{properties.major}{properties.minor}",
        }
        with suppress(DeviceError):
            versions["driver"] = str(_driver_version())
        return versions

    def _pci_address(self) -> str:
        text = ctypes.create_string_buffer(32)
        _runtime().call("musaDeviceGetPCIBusId", text, len(text), self.index)
        return text.value.decode()

    def _pin(self, address: int, size_bytes: int) -> int | None:
        alias = c_void_p()
        with self.calling("pin host memory"):
            _runtime().call("musaHostRegister", c_void_p(address), c_size_t(size_bytes), _MAPPED)
            with suppress(DeviceError):  # Copies need no alias.
                _runtime().call("musaHostGetDevicePointer", byref(alias), c_void_p(address), 0)
        return alias.value

    def _unpin(self, address: int) -> None:
        with self.calling("unpin host memory"):
            _runtime().call("musaHostUnregister", c_void_p(address))


@functools.cache
def _runtime() -> Library:
    return Library.in_use("libmusart.so", _explain)


def _explain(runtime: ctypes.CDLL, status: int) -> str:
    runtime.musaGetLastError()  # Left in place, the error would fail the next kernel launch on this thread.
    runtime.musaGetErrorString.restype = ctypes.c_char_p
    return (runtime.musaGetErrorString(status) or b"").decode(errors="replace")


def _driver_version() -> int:
    number = ctypes.c_int()
    _runtime().call("musaDriverGetVersion", byref(number))
    return number.value
