"""Sign codes for blocks of vectors, and the kernels that write and score them.

A block is kept as its mean and, for each vector, the signs and the mean size of its difference from that.
A query is rounded to four bit planes, so its product with a vector's signs is four Hamming distances.
"""

import logging
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from kvhal.hal import registry
from kvhal.hal.capability import Capability, Evidence, State
from kvhal.hal.device import Device
from kvhal.hal.errors import HalError, UnavailableError

log = logging.getLogger(__name__)

WORD_BITS = 32
PLANES = 4
MIDDLE = (2**PLANES - 1) / 2
"""A query's element is `step * (level - MIDDLE)`."""
BLOCK_SIZES = (16, 32, 64, 128, 256)

_lock = threading.Lock()
_loaded: "weakref.WeakKeyDictionary[Device, dict[str, tuple[HashKernel | None, Capability]]]"
_loaded = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Codes:
    """One row for each block. All three tensors are contiguous."""

    signs: torch.Tensor
    """int32 [rows, words, vectors]. Bit `b` of word `w` says that element `32 * w + b` is above the mean."""
    scales: torch.Tensor
    """bfloat16 [rows, vectors]."""
    means: torch.Tensor
    """bfloat16 [rows, bits]."""

    @classmethod
    def blank(cls, rows: int, vectors: int, bits: int, device: torch.device) -> "Codes":
        if vectors not in BLOCK_SIZES or bits < 1 or bits % WORD_BITS:
            raise ValueError(
                f"a block of {vectors} vectors of {bits} elements has no codes; it needs one of "
                f"{BLOCK_SIZES} vectors, and a multiple of {WORD_BITS} elements"
            )
        return cls(
            torch.zeros(rows, bits // WORD_BITS, vectors, dtype=torch.int32, device=device),
            torch.zeros(rows, vectors, dtype=torch.bfloat16, device=device),
            torch.zeros(rows, bits, dtype=torch.bfloat16, device=device),
        )

    @staticmethod
    def row_bytes(vectors: int, bits: int) -> int:
        return vectors * bits // 8 + 2 * vectors + 2 * bits


class Queries(NamedTuple):
    values: torch.Tensor
    """float32 [groups, queries, bits]."""
    planes: torch.Tensor
    """int32 [groups, queries, words, PLANES]: each bit of the levels, lowest first, packed like signs."""
    steps: torch.Tensor
    """float32 [groups, queries]."""


class HashKernel(ABC):
    """Its work is ordered like the calling thread's own torch operations.

    A subclass's constructor raises `UnavailableError`, with the reason, if it cannot run here. Its hooks get
    contiguous tensors, none of them empty, and must not follow a row number that is out of range.
    """

    name: ClassVar[str]
    priority: ClassVar[int] = 0
    levels: ClassVar[Mapping[str, Evidence]] = {}
    """Its evidence, by platform. With none, no test has run it there."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._bit_values = (1 << torch.arange(WORD_BITS)).int().to(device.torch_device)
        self._plane_numbers = torch.arange(PLANES, dtype=torch.int32)[:, None].to(device.torch_device)

    @classmethod
    @abstractmethod
    def serves(cls, device: Device) -> bool:
        """Whether it is meant for this kind of device at all."""

    @property
    def evidence(self) -> Evidence:
        return self.levels.get(self.device.platform, Evidence.NAMES_ONLY)

    def describe(self) -> str:
        return ""

    def encode(self, blocks: torch.Tensor, rows: torch.Tensor, codes: Codes) -> None:
        """Write float32 `blocks` [n, vectors, bits] to the int32 `rows` [n], skipping any out of range."""
        shape = (len(rows), codes.scales.shape[1], codes.means.shape[1])
        _require(blocks, "blocks", torch.float32, shape, codes)
        _require(rows, "rows", torch.int32, shape[:1], codes)
        if len(rows):
            self._encode(blocks.contiguous(), rows.contiguous(), codes)

    def score(self, queries: torch.Tensor, rows: torch.Tensor, codes: Codes) -> torch.Tensor:
        """Estimates each query's largest product with a vector of each of its group's blocks.

        float32 `queries` [groups, queries, bits] and int32 `rows` [groups, n] give float32 [groups, queries,
        n]. A row that is out of range scores minus infinity.
        """
        _require(queries, "queries", torch.float32, (None, None, codes.means.shape[1]), codes)
        _require(rows, "rows", torch.int32, (len(queries), None), codes)
        scores = queries.new_empty(*queries.shape[:2], rows.shape[1])
        if scores.numel():
            self._score(self._rounded(queries.contiguous()), rows.contiguous(), codes, scores)
        return scores

    @abstractmethod
    def _encode(self, blocks: torch.Tensor, rows: torch.Tensor, codes: Codes) -> None: ...

    @abstractmethod
    def _score(self, queries: Queries, rows: torch.Tensor, codes: Codes, scores: torch.Tensor) -> None:
        """`values . mean + step * max(scale * (MIDDLE * bits - distance))` over a block's vectors.

        The distance sums each plane's Hamming distance from the signs, times 2 to the plane's number.
        """

    def _pack(self, bits: torch.Tensor) -> torch.Tensor:
        """[..., 32] of 0 and 1 to int32 [...]."""
        return (bits * self._bit_values).sum(-1, dtype=torch.int32)

    def _rounded(self, values: torch.Tensor) -> Queries:
        steps = values.abs().amax(-1, keepdim=True).clamp_(min=1e-20).div_(MIDDLE)
        levels = (values / steps).add_(MIDDLE + 0.5).int().view(*values.shape[:2], -1, 1, WORD_BITS)
        return Queries(values, self._pack(levels >> self._plane_numbers & 1), steps.squeeze(-1))


def hash_kernels() -> dict[str, type[HashKernel] | HalError]:
    """By name, the best first, or why one could not be loaded."""
    return registry.plugins("kvhal.hash_kernels", HashKernel)


def load_hash_kernel(device: Device, name: str) -> tuple[HashKernel | None, Capability]:
    """The named kernel, if it works on `device`, and its state. Each is tried once for each device."""
    with _lock:
        tried = _loaded.setdefault(device, {})
        if name not in tried:
            tried[name] = _try_kernel(device, name)
        return tried[name]


def best_hash_kernel(device: Device) -> HashKernel:
    """Logs why it passed over a better one."""
    reasons = []
    for name, kind in hash_kernels().items():
        if isinstance(kind, HalError) or kind.serves(device):
            kernel, capability = load_hash_kernel(device, name)
            if kernel is not None:
                return kernel
            reasons.append(f"the {name} hash kernel is {capability.state.value}: {capability.reason}")
            log.warning("Trying a slower kernel, as %s", reasons[-1])
    raise UnavailableError("; ".join([f"no hash kernel works on {device}", *reasons]))


def _try_kernel(device: Device, name: str) -> tuple[HashKernel | None, Capability]:
    from kvhal.hal.hashing_selftest import self_test

    if isinstance(kind := hash_kernels().get(name), HalError):
        return None, Capability(State.BROKEN, str(kind))
    if kind is None or not kind.serves(device):
        return None, Capability(State.ABSENT, f"there is none for the {device.platform} platform")
    try:
        self_test(kernel := kind(device))
    except NotImplementedError as error:
        return None, Capability(State.ABSENT, f"torch lacks an operator here: {str(error).split('. ')[0]}")
    except Exception as error:  # noqa: BLE001 - any fault in a kernel makes it broken, not the caller
        state = State.ABSENT if isinstance(error, UnavailableError) else State.BROKEN
        return None, Capability(state, str(error) or type(error).__name__)
    return kernel, Capability(State.WORKS, kernel.describe())


def _require(
    tensor: torch.Tensor, what: str, dtype: torch.dtype, shape: tuple[int | None, ...], codes: Codes
) -> None:
    fits = tensor.ndim == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
    )
    if not fits or tensor.dtype != dtype or tensor.device != codes.signs.device:
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{what} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}; give {dtype} [{sizes}] on "
            f"{codes.signs.device}"
        )
