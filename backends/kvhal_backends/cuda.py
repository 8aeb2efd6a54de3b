"""NVIDIA GPUs, through `torch.cuda` and the driver's library.

Host memory is registered with the driver, not the runtime: a refusal by the runtime would stay behind as
its last error, and fail the next kernel launch of whoever checks for one.
"""

import ctypes
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import torch

from kvhal.hal import DeviceError, Evidence, Feature, UnavailableError
from kvhal_backends.accelerator import Accelerator
from kvhal_backends.library import Library, StatusError

_PORTABLE, _MAPPED = 1, 2
_NO_DEVICE = 100


class CudaDevice(Accelerator):
    platform = "cuda"
    torch_type = "cuda"
    evidence = Evidence.NAMES_ONLY
    plugin = "torch.cuda"
    install_hint = "install a CUDA build of torch"
    visible_variable = "CUDA_VISIBLE_DEVICES"
    device_files = ("/dev/nvidia", "/dev/dxg")

    def __init__(self, index: int) -> None:
        self._handle, self._context = ctypes.c_int(), c_void_p()
        _driver().call("cuInit", 0)
        _driver().call("cuDeviceGet", byref(self._handle), index)
        _driver().call("cuDevicePrimaryCtxRetain", byref(self._context), self._handle)
        super().__init__(index)

    @contextmanager
    def current(self) -> Iterator[None]:
        # torch binds no context to a new thread whose default device is already the right one.
        with super().current():
            _driver().call("cuCtxPushCurrent_v2", self._context)
            try:
                yield
            finally:
                _driver().call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def driver(self) -> Library:
        return _driver()

    @classmethod
    def _load_api(cls) -> Any:
        if torch.version.cuda is None:
            built = "for ROCm" if torch.version.hip else "without CUDA"
            raise UnavailableError(f"torch {torch.__version__} was built {built}; {cls.install_hint}")
        return super()._load_api()

    @classmethod
    def _driver_fault(cls) -> str | None:
        try:
            _driver().call("cuInit", 0)
        except UnavailableError as error:
            return f"there is no NVIDIA driver ({error}); install one, or give the container --gpus all"
        except StatusError as error:
            if error.status != _NO_DEVICE:
                return f"the NVIDIA driver does not start ({error}); see what nvidia-smi says"
        if (offered := _driver_version())[0] < int(str(torch.version.cuda).split(".")[0]):
            return (
                f"the driver supports CUDA {offered[0]}.{offered[1]} and torch needs {torch.version.cuda}; "
                "upgrade the driver, or install a build of torch for it"
            )
        return None

    def _versions(self, properties: Any) -> Mapping[str, str]:
        return {
            "cuda": str(torch.version.cuda),
            "driver": "{}.{}".format(*_driver_version()),
            "architecture": f"sm_{properties.major}{properties.minor}",
        }

    def _pci_address(self) -> str:
        text = ctypes.create_string_buffer(32)
        _driver().call("cuDeviceGetPCIBusId", text, len(text), self._handle)
        return text.value.decode()

    def _lack(self, feature: Feature) -> str | None:
        if feature is Feature.MEMORY_IPC and (allocator := self.api.get_allocator_backend()) != "native":
            return f"torch's {allocator} allocator cannot share memory; use its native one"
        return super()._lack(feature)

    def _pin(self, address: int, size_bytes: int) -> int | None:
        alias = c_void_p()
        with self.calling("pin host memory"):
            _driver().call(
                "cuMemHostRegister_v2", c_void_p(address), c_size_t(size_bytes), _PORTABLE | _MAPPED
            )
            with suppress(DeviceError):  # Copies need no alias.
                _driver().call("cuMemHostGetDevicePointer_v2", byref(alias), c_void_p(address), 0)
        return alias.value

    def _unpin(self, address: int) -> None:
        with self.calling("unpin host memory"):
            _driver().call("cuMemHostUnregister", c_void_p(address))


@functools.cache
def _driver() -> Library:
    return Library("libcuda.so.1", _explain)


def _explain(driver: ctypes.CDLL, status: int) -> str:
    text = ctypes.c_char_p()
    driver.cuGetErrorString(status, byref(text))
    return (text.value or b"").decode(errors="replace")


def _driver_version() -> tuple[int, int]:
    number = ctypes.c_int()
    _driver().call("cuDriverGetVersion", byref(number))
    return number.value // 1000, number.value % 1000 // 10
