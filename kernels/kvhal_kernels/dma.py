"""The batched copy. It serves no device yet."""

from kvhal.hal import Device
from kvhal_kernels.reference import TorchKernel


class DmaKernel(TorchKernel):
    name = "dma"

    @classmethod
    def serves(cls, device: Device) -> bool:
        return False


class NativeDmaKernel(TorchKernel):
    name = "native"

    @classmethod
    def serves(cls, device: Device) -> bool:
        return False
