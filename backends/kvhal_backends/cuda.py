"""The cuda backend."""

from kvhal.hal import Device, Evidence, UnavailableError


class CudaDevice(Device):
    platform = "cuda"
    torch_type = "cuda"
    evidence = Evidence.NAMES_ONLY

    @classmethod
    def count(cls) -> int:
        raise UnavailableError("the cuda backend is not written yet")
