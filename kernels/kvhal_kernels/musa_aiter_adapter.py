"""The musa_aiter adapter. It serves no device yet."""

from kvhal.hal import Device
from kvhal_kernels.reference import TorchKernel


class MusaAiterKernel(TorchKernel):
    name = "native"

    @classmethod
    def serves(cls, device: Device) -> bool:
        return False
