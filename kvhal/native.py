"""Loads the optional native libraries that ci/build_hook.py compiles, or says why one is missing."""

import ctypes
import functools
import logging
import os
from importlib import metadata, util
from pathlib import Path

log = logging.getLogger(__name__)


def load(name: str, abi_version: int, folder: Path) -> ctypes.CDLL:
    """Raises `FileNotFoundError` if it was not built, and another `OSError` if it was but cannot be used.

    Calls into it release the GIL.
    """
    path = folder / f"lib{name}.so"
    # The reason is kept with the install, as editable installs of one checkout share its libraries.
    if reason := metadata.distribution("kvhal").read_text(f"extra_metadata/{name}.absent"):
        raise FileNotFoundError(reason)
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; install kvhal again to build it")
    try:
        library = ctypes.CDLL(str(path))
        found = library.kvhal_abi_version()
    except (OSError, AttributeError) as error:
        raise OSError(f"its library did not load ({error}); install kvhal again on this machine") from error
    if found != abi_version:
        raise OSError(f"{path} has ABI version {found}, not {abi_version}; install kvhal again to rebuild it")
    return library


@functools.cache
def load_optional(name: str, abi_version: int) -> ctypes.CDLL | None:
    """None, with the reason logged once, where Python must do its work."""
    package = util.find_spec("kvhal_kernels")  # All libraries are in its folder. It is not imported.
    try:
        return load(name, abi_version, Path(package.origin if package and package.origin else "").parent)
    except OSError as error:
        level = logging.INFO if isinstance(error, FileNotFoundError) else logging.WARNING
        log.log(level, "Python does the work of the native %s library, which is slower: %s", name, error)
        return None


def io_threads() -> int:
    """For one folder or one server. Even on few cores, it takes several to fill a disk or a link."""
    return min(max(len(os.sched_getaffinity(0)), 4), 16)


def address_of(buffer: memoryview) -> int:
    """The buffer must be writable."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
