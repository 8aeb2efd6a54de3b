"""Chooses a kernel for each plan and launches it."""

import logging
import threading
import weakref

from kvhal.hal import registry
from kvhal.hal.capability import Capability, State
from kvhal.hal.device import Device
from kvhal.hal.errors import HalError, UnavailableError
from kvhal.hal.kernel import Kernel
from kvhal.hal.pages import PageTable
from kvhal.hal.plan import CopyPlan
from kvhal.hal.selftest import compare_with_reference
from kvhal.hal.stream import Event, Stream

log = logging.getLogger(__name__)

AUTO = "auto"
REFERENCE = "torch"

_lock = threading.RLock()


class Copier:
    """Carries out plans on one device with the kernel named by `transfer`.

    `auto` takes the best kernel that works and accepts the plan, and logs once why it passed over a better
    one. A kernel asked for by name is the only one used: if it cannot be, that is an `UnavailableError`.
    """

    def __init__(self, device: Device, transfer: str = AUTO) -> None:
        self.device = device
        self._logged: set[str] = set()
        self._owned: weakref.WeakSet[PageTable] = weakref.WeakSet()
        names = kernel_names()
        if transfer != AUTO and transfer not in names:
            raise UnavailableError(f"there is no kernel {transfer!r}; use one of {', '.join([AUTO, *names])}")
        self._kernels: list[Kernel] = []
        for name in names if transfer == AUTO else [transfer]:
            kernel, capability = load_kernel(device, name)
            if kernel is not None:
                self._kernels.append(kernel)
            elif transfer != AUTO or name == REFERENCE:
                raise UnavailableError(
                    f"the {name} kernel is {capability.state.value} on {device}: {capability.reason}"
                    + ("" if name == REFERENCE else f"; set transfer to {AUTO} to use one that works")
                )
            elif capability.state is State.BROKEN or _kernel_class(device, name) is not None:
                level = logging.WARNING if capability.state is State.BROKEN else logging.INFO
                log.log(level, "The %s kernel is %s: %s", name, capability.state.value, capability.reason)

    def kernel_for(self, plan: CopyPlan) -> Kernel:
        """The kernel that `copy` would use."""
        refusals = []
        for kernel in self._kernels:
            if (reason := kernel.refusal(plan)) is None:
                break
            refusals.append(f"the {kernel.name} kernel refuses a plan: {reason}")
        else:
            raise UnavailableError(f"{'; '.join(refusals)}; set transfer to {AUTO} to use one that takes it")
        for refusal in set(refusals) - self._logged:
            self._logged.add(refusal)
            log.info("Using %s, as %s", kernel.name, refusal)
        return kernel

    def copy(self, plan: CopyPlan, stream: Stream) -> Event:
        """Queue the copy. Until the event completes, leave the plan's blocks and slots alone.

        If this raises, nothing was queued; a failure after that surfaces on the event.
        """
        if stream.device is not self.device:
            raise ValueError(f"the stream is on {stream.device}; use one of {self.device}")
        if plan.table not in self._owned:
            if not all(self.device.owns(pages.memory) for pages in plan.table.pages):
                raise ValueError(f"the plan's pages are not in the memory of {self.device}; use device_of")
            self._owned.add(plan.table)
        if plan.host.closed:
            raise ValueError("the plan's host memory was closed; keep it open until its copies end")
        kernel = self.kernel_for(plan)
        try:
            kernel.launch(plan, stream)
        except Exception as error:  # noqa: BLE001 - part of the copy may be queued, so fail behind it

            def fail(error: Exception = error) -> None:
                raise error

            stream.submit(fail)
        return stream.record()


def kernel_names() -> list[str]:
    """What `transfer` may name, the best first."""
    found = registry.kernels().items()
    return list(dict.fromkeys(point if isinstance(kind, HalError) else kind.name for point, kind in found))


def load_kernel(device: Device, name: str) -> tuple[Kernel | None, Capability]:
    """The named kernel, if it works on `device`, and its state. Each is tried once for each device."""
    with _lock:
        if name not in device.loaded_kernels:
            device.loaded_kernels[name] = _try_kernel(device, name)
        return device.loaded_kernels[name]


def _kernel_class(device: Device, name: str) -> type[Kernel] | None:
    kinds = (kind for kind in registry.kernels().values() if not isinstance(kind, HalError))
    return next((kind for kind in kinds if kind.name == name and kind.serves(device)), None)


def _try_kernel(device: Device, name: str) -> tuple[Kernel | None, Capability]:
    if isinstance(failure := registry.kernels().get(name), HalError):
        return None, Capability(State.BROKEN, str(failure))
    try:
        if (kind := _kernel_class(device, name)) is None:
            raise UnavailableError(f"there is none for the {device.platform} platform")
        kernel = kind(device)
        if name == REFERENCE:
            compare_with_reference(kernel, kernel)  # It shows only that the reference runs on this device.
        else:
            reference, capability = load_kernel(device, REFERENCE)
            if reference is None:
                raise HalError(f"there is no reference to check it with: {capability.reason}")
            compare_with_reference(kernel, reference)
    except UnavailableError as reason:
        return None, Capability(State.ABSENT, str(reason))
    except Exception as error:  # noqa: BLE001 - any fault in a kernel makes it broken, not the caller
        return None, Capability(State.BROKEN, str(error) or type(error).__name__)
    return kernel, Capability(State.WORKS, kernel.describe())
