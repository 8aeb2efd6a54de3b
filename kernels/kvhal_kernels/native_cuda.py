"""The CUDA kernel of csrc/cuda_copy.cu, which reads and writes mapped host memory."""

from collections.abc import Mapping
from ctypes import c_char_p, c_int64, c_void_p
from typing import ClassVar

from kvhal.hal import CopyPlan, Device, DeviceError, Direction, Evidence, Kernel, Stream, UnavailableError
from kvhal_kernels.library import load_library
from kvhal_kernels.pieces import table_of_plan
from kvhal_kernels.uploads import Uploads

ABI_VERSION = 1
# The bytes that one warp holds in flight.
PIECE_BYTES = 4 << 10
_LOAD_TIMEOUT_S = 60.0


class CudaKernel(Kernel):
    name = "native"
    priority = 60
    levels: ClassVar[Mapping[str, Evidence]] = {"cuda": Evidence.COMPILED}

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        library = load_library("cuda_copy", ABI_VERSION)
        library.kvhal_load.restype = library.kvhal_launch.restype = c_char_p
        library.kvhal_launch.argtypes = [c_void_p, *[c_int64] * 5, c_void_p]
        self._launch = library.kvhal_launch
        self._uploads = Uploads(device)
        faults: list[bytes | None] = []
        with device.create_stream() as stream:  # Work on a stream has the device's context.
            stream.submit(lambda: faults.append(library.kvhal_load()))
            stream.synchronize(_LOAD_TIMEOUT_S)
        if fault := faults[0]:
            raise UnavailableError(
                f"the CUDA kernel does not load ({fault.decode()}); install kvhal again with an nvcc that "
                "suits this driver and GPU"
            )

    @classmethod
    def serves(cls, device: Device) -> bool:
        return device.platform == "cuda"

    def describe(self) -> str:
        return "a CUDA kernel on mapped host memory"

    def refusal(self, plan: CopyPlan) -> str | None:
        if plan.host.device_address is None:
            return "the device does not see its host memory as one mapped range"
        return None

    def launch(self, plan: CopyPlan, stream: Stream) -> None:
        table = table_of_plan(plan, PIECE_BYTES)
        upload = self._uploads.prepare(table.words)

        def work() -> None:
            words, to_host = upload(), plan.direction is Direction.TO_HOST
            counts = (table.pieces, table.blocks, table.blocks_per_slot, to_host)
            base = plan.host.device_address
            if fault := self._launch(words.data_ptr(), base, *counts, stream.native_handle()):
                raise DeviceError(f"the CUDA kernel did not launch: {fault.decode()}")

        stream.submit(work)
