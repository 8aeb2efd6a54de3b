"""The Triton kernel. It serves no device yet."""

from kvhal.hal import Device
from kvhal_kernels.reference import TorchKernel


class TritonKernel(TorchKernel):
    name = "triton"

    @classmethod
    def serves(cls, device: Device) -> bool:
        return False
