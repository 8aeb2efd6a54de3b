"""Launches triton_program.py, on any accelerator whose vendor has a Triton."""

import importlib
import os
from collections.abc import Callable, Mapping
from typing import ClassVar

from kvhal.hal import CopyPlan, Device, Direction, Evidence, Stream, UnavailableError
from kvhal_kernels.batches import Batch
from kvhal_kernels.copy_engines import optional_engine
from kvhal_kernels.pieces import PointerTable, table_of_batch, table_of_plan
from kvhal_kernels.staging import Packer, StagedKernel

# A piece must fit Ascend's on-chip buffer, several times over.
PIECE_BYTES = 16 << 10
# Enough bytes in flight to fill the link, while most of the device stays with the model.
MOST_PROGRAMS = 64
_ACCESS_BYTES = 16


class TritonKernel(StagedKernel):
    name = "triton"
    priority = 40
    levels: ClassVar[Mapping[str, Evidence]] = {"cuda": Evidence.COMPILED, "ascend": Evidence.COMPILED}

    def __init__(self, device: Device) -> None:
        self._version = triton_version(device)
        self.program = importlib.import_module("kvhal_kernels.triton_program").copy_pieces
        super().__init__(device, optional_engine(device))
        self.reaches_host = device.platform == "cuda"
        """Whether it works on mapped host memory. Only NVIDIA's Triton is known to; the others stage."""

    @classmethod
    def serves(cls, device: Device) -> bool:
        return not device.cpu_addressable and (device.torch_type != "cpu" or _interpreted())

    def describe(self) -> str:
        return f"Triton {self._version}, {'on mapped host memory' if self.reaches_host else 'staged'}"

    def launch(self, plan: CopyPlan, stream: Stream) -> None:
        if self.reaches_host and (base := plan.host.device_address) is not None:
            run = self._launcher(plan, table_of_plan(plan, PIECE_BYTES))
            stream.submit(lambda: run(base))
        else:
            super().launch(plan, stream)

    def _packer(self, batch: Batch) -> Packer:
        run = self._launcher(batch.plan, table_of_batch(batch, PIECE_BYTES))
        return lambda staging: run(staging.data_ptr())

    def _launcher(self, plan: CopyPlan, table: PointerTable) -> Callable[[int], None]:
        upload, grid = self._uploads.prepare(table.words), (min(table.pieces * table.blocks, MOST_PROGRAMS),)
        counts, alignment = (table.pieces, table.blocks, table.blocks_per_slot), table.alignment

        def run(base: int) -> None:
            aligned = not (base % _ACCESS_BYTES or alignment % _ACCESS_BYTES)
            to_host = int(plan.direction is Direction.TO_HOST)
            self.program[grid](upload(), base, *counts, to_host, PIECE_BYTES=PIECE_BYTES, ALIGNED=aligned)

        return run


def triton_version(device: Device) -> str:
    """Raises `UnavailableError` if Triton cannot run on `device`."""
    if _interpreted() and device.torch_type != "cpu":
        raise UnavailableError("Triton's interpreter cannot reach device memory; unset TRITON_INTERPRET")
    try:
        return str(importlib.import_module("triton").__version__)
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise UnavailableError("Triton is not installed; install the vendor's build of it") from error


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
