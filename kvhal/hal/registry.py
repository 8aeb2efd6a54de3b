"""Finds backends and kernels through entry points, the built-in ones too."""

import functools
import logging
from importlib.metadata import entry_points
from typing import Any

import torch

from kvhal.hal.device import Device
from kvhal.hal.errors import HalError, UnavailableError
from kvhal.hal.kernel import Kernel

log = logging.getLogger(__name__)


@functools.cache
def backends() -> dict[str, type[Device] | HalError]:
    """Each backend by platform, the highest priority first, or why it could not be loaded."""
    return _load("kvhal.backends", Device)


@functools.cache
def kernels() -> dict[str, type[Kernel] | HalError]:
    """Each kernel by entry point, the highest priority first, or why it could not be loaded."""
    return _load("kvhal.kernels", Kernel)


def platforms() -> list[str]:
    """The names of the installed backends, whether or not they have a device here."""
    return list(backends())


def open_device(platform: str | None = None, index: int = 0) -> Device:
    """A device of the named platform or, with no name, of the best one that this machine has."""
    if platform is not None:
        backend = backends().get(platform)
        if backend is None:
            raise UnavailableError(f"there is no platform {platform!r}; use one of {', '.join(platforms())}")
        if isinstance(backend, HalError):
            raise backend
        return backend.open(index)
    for name, backend in backends().items():
        if isinstance(backend, HalError) or not backend.detected:
            continue
        try:
            backend.count()
        except UnavailableError as reason:
            log.debug("Not using %s: %s", name, reason)
        else:
            return backend.open(index)
    raise UnavailableError("no backend is installed; install kvhal with pip, which registers them")


def device_of(tensor: torch.Tensor) -> Device:
    """The device that holds `tensor`."""
    for backend in backends().values():
        if not isinstance(backend, HalError) and (device := backend.claim(tensor)) is not None:
            return device
    raise UnavailableError(
        f"no backend handles tensors on {tensor.device}; the installed ones are {', '.join(platforms())}"
    )


def _load(group: str, base: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    broken: dict[str, HalError] = {}
    for point in entry_points(group=group):
        try:
            plugin = point.load()
            if not (isinstance(plugin, type) and issubclass(plugin, base)):
                raise TypeError(f"it is not a subclass of {base.__name__}")
            found[point.name] = plugin
        except Exception as error:  # noqa: BLE001 - one package's fault must not hide the others
            broken[point.name] = HalError(f"{point.value} did not load: {type(error).__name__}: {error}")
            log.warning("%s", broken[point.name])
    return {**dict(sorted(found.items(), key=lambda item: (-item[1].priority, item[0]))), **broken}
