"""The musa backend."""

from kvhal.hal import Device, Evidence, UnavailableError


class MusaDevice(Device):
    platform = "musa"
    torch_type = "musa"
    evidence = Evidence.NAMES_ONLY

    @classmethod
    def count(cls) -> int:
        raise UnavailableError("the musa backend is not written yet")
