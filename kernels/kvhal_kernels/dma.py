"""The vendor's copy engine, straight between the pages and the slots. It uses no compute unit."""

from kvhal.hal import CopyPlan, Device, Kernel, Stream
from kvhal_kernels.copy_engines import ENGINES


class DmaKernel(Kernel):
    name = "dma"
    priority = 80

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._engine = ENGINES[device.platform](device)

    @classmethod
    def serves(cls, device: Device) -> bool:
        return device.platform in ENGINES

    def describe(self) -> str:
        return self._engine.describe()

    def refusal(self, plan: CopyPlan) -> str | None:
        return None if plan.host.pinned else "its host memory is not pinned, so each run would block"

    def launch(self, plan: CopyPlan, stream: Stream) -> None:
        stream.submit(lambda: self._engine.queue(self._engine.list_copies(plan), plan.direction, stream))


class NativeDmaKernel(DmaKernel):
    """What `native` means where a platform has no kernel of its own."""

    name = "native"
    priority = 0
    wanted = False
