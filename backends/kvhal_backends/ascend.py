"""Huawei Ascend A2 and A3, through torch_npu and the ACL runtime that it loads.

torch_npu hands work to ACL from a thread of its own. Reading a stream's `npu_stream` waits until that thread
has caught up, which is all that orders a direct ACL call after earlier torch operations: never keep it.
"""

import ctypes
import dataclasses
import functools
import importlib
import os
import platform
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from ctypes import byref, c_uint64, c_void_p
from typing import Any, ClassVar

import torch

from kvhal.hal import DeviceError, DeviceInfo, Evidence, Feature, UnavailableError
from kvhal_backends.accelerator import Accelerator
from kvhal_backends.library import Library, StatusError

_MAPPED, _PINNED = 0x2, 0x10000000
_UNSUPPORTED = 207000
# Up to this release, Linux may swap a page that the driver has pinned, so CANN takes only locked memory.
_LAST_SWAPPING_LINUX = (5, 10)
# ACL's NCHW, NHWC, ND and NCDHW. The other formats are tiled, and torch's operators convert them.
_PLAIN_FORMATS = (0, 1, 2, 30)
# The SoCs of each family. A plain Ascend910B, with no digit, is of the first generation.
_FAMILIES = {"A2": r"Ascend910B[1-4].*", "A3": r"Ascend910_93\d\d.*"}


class _PcieInfo(ctypes.Structure):
    """DCMI's `dcmi_pcie_info_all`."""

    _fields_ = (
        ("ids", ctypes.c_uint * 4),
        *((name, ctypes.c_uint) for name in ("domain", "bus", "device", "function")),
        ("reserved", ctypes.c_char * 32),
    )


class AscendDevice(Accelerator):
    platform = "ascend"
    torch_type = "npu"
    evidence = Evidence.FAKE_RUNTIME
    plugin = "torch_npu"
    install_hint = "install CANN and the torch-npu for this torch, and source CANN's set_env.sh"
    visible_variable = "ASCEND_RT_VISIBLE_DEVICES"
    device_files = ("/dev/davinci",)
    needs: ClassVar[Mapping[Feature, str]] = {
        Feature.PINNED_HOST_MEMORY: "driver 25.0 and a CANN for it",
        Feature.MEMORY_IPC: "torch_npu 2.8.0, and a CANN and driver for it",
        Feature.EVENT_IPC: "torch_npu 2.10.0 and a CANN for it, and either 4 KiB pages or driver 26.0",
    }

    def __init__(self, index: int) -> None:
        self._locked_bytes: dict[int, int] = {}
        """By address, the registrations that had to be locked."""
        super().__init__(index)

    @classmethod
    def count(cls) -> int:
        count = super().count()
        _family(cls._load_api().get_device_name(0))
        return count

    def owns(self, tensor: torch.Tensor) -> bool:
        if not super().owns(tensor):
            return False
        if (form := importlib.import_module(self.plugin).get_npu_format(tensor)) not in _PLAIN_FORMATS:
            raise UnavailableError(
                f"{self} cannot copy a tensor in the format {form!s}, as its strides do not say where its "
                "bytes are; allocate it in the format ND"
            )
        return True

    def flush(self, native: Any) -> None:
        self.raw_stream(native)

    def driver(self) -> Library:
        return _runtime()

    @classmethod
    def _driver_fault(cls) -> str | None:
        try:
            Library("libascend_hal.so")
        except UnavailableError as error:
            return f"there is no Ascend driver ({error}); install one, or mount it into the container"
        return None

    def _describe(self, properties: Any) -> DeviceInfo:
        info = super()._describe(properties)
        family = _family(info.name)
        node = info.numa_node if family == "A2" else None  # An A3 has no near node.
        return dataclasses.replace(info, name=f"{info.name} ({family})", numa_node=node)

    def _versions(self, properties: Any) -> Mapping[str, str]:
        versions = {"torch_npu": str(importlib.import_module(self.plugin).__version__)}
        for module in ("CANN", "DRIVER"):
            with suppress(AttributeError, RuntimeError):  # An old torch_npu or CANN cannot say.
                if version := self.api.utils.get_cann_version(module):
                    versions[module.lower()] = version
        return versions

    def _pci_address(self) -> str:
        manager, card, chip, pcie = Library("libdcmi.so"), ctypes.c_int(), ctypes.c_int(), _PcieInfo()
        manager.call("dcmi_init")
        manager.call(
            "dcmi_get_card_id_device_id_from_logicid", byref(card), byref(chip), self._unfiltered_index()
        )
        manager.call("dcmi_get_device_pcie_info_v2", card, chip, byref(pcie))
        return f"{pcie.domain:04x}:{pcie.bus:02x}:{pcie.device:02x}.{pcie.function:x}"

    def _lack(self, feature: Feature) -> str | None:
        if feature is Feature.PINNED_HOST_MEMORY:
            if not _runtime().has("aclrtHostRegister"):
                return "this CANN cannot register host memory"
            if self._older("driver", (25, 0)):
                return f"driver {self.info.versions['driver']} cannot register host memory"
        if feature is Feature.MEMORY_IPC and not _runtime().has("aclrtIpcMemGetExportKey"):
            return "this CANN cannot share device memory"
        return super()._lack(feature)

    def _caveat(self, feature: Feature) -> str:
        if feature is not Feature.PINNED_HOST_MEMORY:
            return ""
        caveats = []
        if self._older("driver", (25, 5)) or self._older("cann", (8, 5)):
            caveats.append("torch's copies block the caller; they overlap with driver 25.5 and CANN 8.5")
        if _needs_locked_memory():
            caveats.append("on Linux 5.10 and older it is locked first, which ulimit -l must allow")
        return "; ".join(caveats)

    def _older(self, part: str, release: tuple[int, int]) -> bool:
        return (_release(self.info.versions.get(part, "")) or release) < release

    def _pin(self, address: int, size_bytes: int) -> int | None:
        start, size = c_void_p(address), c_uint64(size_bytes)
        with ExitStack() as undo, self.calling("pin host memory"):
            if _needs_locked_memory():
                if _libc().mlock(start, size):
                    raise DeviceError(f"mlock failed: {os.strerror(ctypes.get_errno())}")
                self._locked_bytes[address] = size_bytes
                undo.callback(self._unlock, address)
            alias = _register(start, size)
            undo.pop_all()
        return alias

    def _unpin(self, address: int) -> None:
        with self.calling("unpin host memory"):
            _runtime().call("aclrtHostUnregister", c_void_p(address))
        self._unlock(address)

    def _unlock(self, address: int) -> None:
        if size_bytes := self._locked_bytes.pop(address, 0):
            _libc().munlock(c_void_p(address), c_uint64(size_bytes))


def _register(start: c_void_p, size: c_uint64) -> int | None:
    """Returns the device's address of the memory, if it has one. Copies need none."""
    runtime, alias = _runtime(), c_void_p()
    if runtime.has("aclrtHostRegisterV2"):
        try:
            runtime.call("aclrtHostRegisterV2", start, size, _MAPPED | _PINNED)
        except StatusError as error:
            if error.status != _UNSUPPORTED:  # Which means a driver that lacks the call.
                if _needs_locked_memory():
                    raise
                # The driver caps what it maps. Pinning alone is enough to make copies asynchronous.
                runtime.call("aclrtHostRegisterV2", start, size, _PINNED)
                return None
        else:
            with suppress(DeviceError):
                runtime.call("aclrtHostGetDevicePointer", start, byref(alias), 0)
            return alias.value
    runtime.call("aclrtHostRegister", start, size, 0, byref(alias))
    return alias.value


def _release(version: str) -> tuple[int, int] | None:
    return (int(found[1]), int(found[2])) if (found := re.match(r"(\d+)\.(\d+)", version)) else None


def _needs_locked_memory() -> bool:
    return (_release(platform.release()) or _LAST_SWAPPING_LINUX) <= _LAST_SWAPPING_LINUX


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _family(soc: str) -> str:
    for family, socs in _FAMILIES.items():
        if re.fullmatch(socs, soc):
            return family
    raise UnavailableError(
        f"the SoC {soc!r} is not supported; use an A2 (Ascend910B1 to B4) or an A3 (Ascend910_93xx)"
    )


@functools.cache
def _runtime() -> Library:
    return Library.in_use("libascendcl.so", _explain)


def _explain(runtime: ctypes.CDLL, status: int) -> str:
    # Both calls clear what they read. torch_npu would report it in place of this thread's next error.
    if hasattr(runtime, "aclrtGetLastError"):
        runtime.aclrtGetLastError(0)
    runtime.aclGetRecentErrMsg.restype = ctypes.c_char_p
    return (runtime.aclGetRecentErrMsg() or b"").decode(errors="replace")
