"""Loads the optional native libraries that ci/build_hook.py compiles, or says why one is missing."""

import ctypes
import itertools
from importlib import metadata
from pathlib import Path

from kvhal.hal import HalError, UnavailableError

FOLDER = Path(__file__).parent


def load_library(name: str, abi_version: int) -> ctypes.CDLL:
    """Raises `UnavailableError` if it was not built, and `HalError` if it was but cannot be used.

    Calls into it release the GIL.
    """
    path = FOLDER / f"lib{name}.so"
    # The reason is kept with the install, as editable installs of one checkout share its libraries.
    if reason := metadata.distribution("kvhal").read_text(f"extra_metadata/{name}.absent"):
        raise UnavailableError(reason)
    if not path.exists():
        raise UnavailableError(f"{path} is missing; install kvhal again to build it")
    try:
        library = ctypes.CDLL(str(path))
        found = library.kvhal_abi_version()
    except (OSError, AttributeError) as error:
        raise HalError(f"its library did not load ({error}); install kvhal again on this machine") from error
    if found != abi_version:
        raise HalError(
            f"{path} has ABI version {found}, not {abi_version}; install kvhal again to rebuild it"
        )
    return library


def path_names(library: ctypes.CDLL) -> list[str]:
    """The library's code paths that this processor runs. Its functions take one by its place here."""
    library.kvhal_path_name.argtypes, library.kvhal_path_name.restype = [ctypes.c_int], ctypes.c_char_p
    names = itertools.takewhile(bool, map(library.kvhal_path_name, itertools.count()))
    return [name.decode() for name in names]
