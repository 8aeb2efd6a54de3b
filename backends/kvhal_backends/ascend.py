"""The ascend backend."""

from kvhal.hal import Device, Evidence, UnavailableError


class AscendDevice(Device):
    platform = "ascend"
    torch_type = "npu"
    evidence = Evidence.NAMES_ONLY

    @classmethod
    def count(cls) -> int:
        raise UnavailableError("the ascend backend is not written yet")
