"""Loads kernels of either contract: each is built and self-tested once for each device."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvhal.hal import registry, selftest, sparse_selftest
from kvhal.hal.capability import Capability, State
from kvhal.hal.device import Device
from kvhal.hal.errors import HalError, UnavailableError
from kvhal.hal.kernel import BaseKernel, Kernel
from kvhal.hal.sparse_kernel import HashKernel

log = logging.getLogger(__name__)

K = TypeVar("K", bound=BaseKernel, covariant=True)

_lock = threading.RLock()


@dataclass(frozen=True)
class KernelLoader(Generic[K]):
    noun: str
    """The word for one of its kernels in messages."""
    installed: Callable[[], Mapping[str, type[K] | HalError]]
    """Gives each class by entry point, the best first, or why it did not import."""
    self_test: Callable[..., None]
    """Raises `UnavailableError` if a new kernel turns out absent, and anything else if it is broken."""

    def names(self) -> list[str]:
        """The best first."""
        found = self.installed().items()
        return list(dict.fromkeys(key if isinstance(kind, HalError) else kind.name for key, kind in found))

    def offers(self, device: Device, name: str) -> bool:
        """Whether a kernel of that name is meant for the device, or did not import and so may be."""
        return isinstance(self.installed().get(name), HalError) or bool(self._classes(device, name))

    def load(self, device: Device, name: str) -> tuple[K | None, Capability]:
        with _lock:
            if (label := f"{name} {self.noun}") not in device.loaded_kernels:
                device.loaded_kernels[label] = self._try(device, name)
            return device.loaded_kernels[label]

    def _classes(self, device: Device, name: str) -> list[type[K]]:
        kinds = (kind for kind in self.installed().values() if not isinstance(kind, HalError))
        return [kind for kind in kinds if kind.name == name and kind.serves(device)]

    def _try(self, device: Device, name: str) -> tuple[K | None, Capability]:
        if isinstance(failure := self.installed().get(name), HalError):
            return None, Capability(State.BROKEN, str(failure))
        absences: list[str] = []
        try:
            for kind in self._classes(device, name):
                try:
                    self.self_test(kernel := kind(device))
                except UnavailableError as reason:
                    absences.append(str(reason))
                else:
                    notes = filter(None, [kernel.describe(), *absences])
                    return kernel, Capability(State.WORKS, "; ".join(notes))
        except Exception as error:  # noqa: BLE001 - any fault in a kernel makes it broken, not the caller
            return None, Capability(State.BROKEN, str(error) or type(error).__name__)
        reasons = "; ".join(dict.fromkeys(absences))
        return None, Capability(State.ABSENT, reasons or f"there is none for the {device.platform} platform")


COPY_KERNELS = KernelLoader("kernel", lambda: registry.kernels(), selftest.self_test)
HASH_KERNELS = KernelLoader("hash kernel", registry.hash_kernels, sparse_selftest.self_test)


def kernel_names() -> list[str]:
    """The names that `transfer` takes, the best first."""
    return COPY_KERNELS.names()


def load_kernel(device: Device, name: str) -> tuple[Kernel | None, Capability]:
    """The named copy kernel, if it works on `device`, and its state."""
    return COPY_KERNELS.load(device, name)


def best_hash_kernel(device: Device) -> HashKernel:
    """Logs why it passed over a better one."""
    reasons = []
    for name in HASH_KERNELS.names():
        kernel, capability = HASH_KERNELS.load(device, name)
        if kernel is not None:
            return kernel
        if HASH_KERNELS.offers(device, name):
            reasons.append(f"the {name} hash kernel is {capability.state.value}: {capability.reason}")
            log.warning("Trying a slower kernel, as %s", reasons[-1])
    raise UnavailableError("; ".join([f"no hash kernel works on {device}", *reasons]))
