"""Finds backends and kernels through entry points, the built-in ones too."""

import functools
import logging
from importlib.metadata import PackageNotFoundError, distribution, entry_points
from typing import Any

import torch

from kvhal.hal.device import Device
from kvhal.hal.errors import HalError, UnavailableError
from kvhal.hal.kernel import Kernel
from kvhal.hal.sparse_kernel import HashKernel

log = logging.getLogger(__name__)


@functools.cache
def backends() -> dict[str, type[Device] | HalError]:
    """Each backend by platform, the highest priority first, or why it could not be loaded."""
    found = _load("kvhal.backends", Device)
    # A second entry point for a backend is only another name for its platform.
    return {
        name: kind
        for name, kind in found.items()
        if isinstance(kind, HalError) or name == kind.platform or found.get(kind.platform) is not kind
    }


@functools.cache
def kernels() -> dict[str, type[Kernel] | HalError]:
    """Each kernel by entry point, the highest priority first, or why it could not be loaded."""
    return _load("kvhal.kernels", Kernel)


@functools.cache
def hash_kernels() -> dict[str, type[HashKernel] | HalError]:
    return _load("kvhal.hash_kernels", HashKernel)


def platforms() -> list[str]:
    """The names of the installed backends, whether or not they have a device here."""
    return list(backends())


@functools.cache
def preferred_platform() -> str | None:
    """The PLATFORM that kvhal was built for, if it was given one."""
    try:
        return distribution("kvhal").read_text("extra_metadata/platform")
    except PackageNotFoundError:
        return None


def open_device(platform: str | None = None, index: int = 0) -> Device:
    """A device of the named platform.

    With no name, of the platform that kvhal was built for or, failing that, of the best one that is here.
    """
    if platform is not None:
        return _backend_named(platform).open(index)
    if (preferred := preferred_platform()) is not None and _is_present(preferred):
        return open_device(preferred, index)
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


def _backend_named(platform: str) -> type[Device]:
    if (backend := backends().get(platform)) is None:
        targets = {point.name: point.value for point in entry_points(group="kvhal.backends")}
        if platform not in targets:
            raise UnavailableError(f"there is no platform {platform!r}; use one of {', '.join(platforms())}")
        backend = next(kind for name, kind in backends().items() if targets[name] == targets[platform])
    if isinstance(backend, HalError):
        raise backend
    return backend


@functools.cache
def _is_present(preferred: str) -> bool:
    """Cached, so that the reason is logged once."""
    try:
        _backend_named(preferred).count()
    except HalError as reason:
        log.warning("Not using %s, which kvhal was built for: %s", preferred, reason)
        return False
    return True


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
