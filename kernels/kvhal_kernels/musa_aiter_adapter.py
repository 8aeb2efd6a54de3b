"""Moore Threads' own gather and scatter, from the optional musa_aiter package.

It is handed opaque bytes in its MLA form: equal layers of [blocks, tokens, head] float16, which it copies as
integers, and a device buffer of [1, layers, tokens, head].
"""

import importlib
import math
import os
from types import ModuleType

import torch

from kvhal.hal import CopyPlan, Device, DeviceError, Direction, HalError, PageTable, UnavailableError
from kvhal_kernels.batches import Batch
from kvhal_kernels.copy_engines import optional_engine
from kvhal_kernels.staging import Packer, StagedKernel

ABI_VERSION = 1
VARIABLE = "LMCACHE_MUSA_NATIVE_KV_TRANSFER"
_VERSION_FUNCTION = "native_lmcache_kv_transfer_abi_version"
_NATIVE_FUNCTION = "is_native_lmcache_kv_transfer_available"
_FUNCTIONS = (
    _VERSION_FUNCTION,
    _NATIVE_FUNCTION,
    "lmcache_mla_paged_to_buffer",
    "lmcache_mla_buffer_to_paged",
)
# Some of its kernels move 16 elements at once and drop what is left over.
_VECTOR_BYTES = 32
# A block is cut into tokens of a usual head's size.
_LONGEST_TOKEN_BYTES = 1024


class MusaAiterKernel(StagedKernel):
    name = "native"
    priority = 60
    wanted = True

    def __init__(self, device: Device) -> None:
        # musa_aiter reads the variable too: unless it is exactly 1, it copies token by token in Python.
        if (setting := os.environ.get(VARIABLE, "")).lower() in ("", "0", "false", "no"):
            raise UnavailableError(f"musa_aiter is used only with {VARIABLE}=1")
        if setting != "1":
            raise HalError(f"{VARIABLE} is {setting!r}; set it to 0 or 1")
        self._aiter = _load_aiter()
        super().__init__(device, optional_engine(device))

    @classmethod
    def serves(cls, device: Device) -> bool:
        return device.platform == "musa"

    def describe(self) -> str:
        return f"musa_aiter, ABI version {ABI_VERSION}"

    def refusal(self, plan: CopyPlan) -> str | None:
        if plan.table.cached(_as_layers) is None:
            return (
                "musa_aiter takes only its MLA form: equal layers, each one row of blocks with no gaps, "
                f"aligned to {_VECTOR_BYTES} bytes"
            )
        return None

    def _packer(self, batch: Batch) -> Packer:
        layers = (batch.plan.table.cached(_as_layers) or [])[batch.pages.start : batch.pages.stop]
        _, tokens, head = layers[0].shape
        ids = torch.tensor(batch.ids, device="cpu")
        upload = self._uploads.prepare((ids[:, None] * tokens + torch.arange(tokens, device="cpu")).view(-1))

        def pack(staging: torch.Tensor) -> None:
            rows = len(batch.stretches)
            buffers = staging.view(torch.float16).view(rows, 1, len(layers), -1, head)
            for buffer, slots in zip(buffers, upload().view(rows, -1), strict=True):
                if batch.plan.direction is Direction.TO_HOST:
                    copied = self._aiter.lmcache_mla_paged_to_buffer(layers, buffer, slots, tokens, head)
                else:
                    copied = self._aiter.lmcache_mla_buffer_to_paged(buffer, layers, slots, 0, tokens, head)
                if not copied:
                    raise DeviceError(f"musa_aiter declined a copy; set {VARIABLE}=0")

        return pack


def _load_aiter() -> ModuleType:
    """The user asked for musa_aiter, so whatever is amiss makes the kernel broken, not absent."""
    remedy = f"get a musa_aiter of ABI version {ABI_VERSION} from Moore Threads, or set {VARIABLE}=0"
    try:
        aiter = importlib.import_module("musa_aiter")
    except Exception as error:
        raise HalError(f"musa_aiter does not load ({type(error).__name__}: {error}); {remedy}") from error
    if missing := [name for name in _FUNCTIONS if not hasattr(aiter, name)]:
        raise HalError(f"musa_aiter has no {', '.join(missing)}; {remedy}")
    if (found := getattr(aiter, _VERSION_FUNCTION)()) != ABI_VERSION:
        raise HalError(f"musa_aiter has ABI version {found}; {remedy}")
    if not getattr(aiter, _NATIVE_FUNCTION)():
        raise HalError(f"musa_aiter lacks its compiled library, so it would copy token by token; {remedy}")
    return aiter


def _as_layers(table: PageTable) -> list[torch.Tensor] | None:
    size = table.pages[0].run_bytes
    for pages in table.pages:
        dense = (pages.repeat, pages.run_bytes, pages.block_stride) == (1, size, size)
        if not dense or math.gcd(pages.address, size) % _VECTOR_BYTES:
            return None
    token_bytes = math.gcd(size, _LONGEST_TOKEN_BYTES)
    layers = (pages.memory[pages.offset : pages.offset + table.blocks * size] for pages in table.pages)
    return [layer.view(torch.float16).view(table.blocks, size // token_bytes, -1) for layer in layers]
