"""The kernels' native libraries."""

import ctypes
import itertools
from pathlib import Path

from kvhal import native
from kvhal.hal import HalError, UnavailableError

FOLDER = Path(__file__).parent


def load_library(name: str, abi_version: int) -> ctypes.CDLL:
    """Raises `UnavailableError` if it was not built, and `HalError` if it was but cannot be used."""
    try:
        return native.load(name, abi_version, FOLDER)
    except OSError as error:
        raise (UnavailableError if isinstance(error, FileNotFoundError) else HalError)(str(error)) from error


def path_names(library: ctypes.CDLL) -> list[str]:
    """The library's code paths that this processor runs. Its functions take one by its place here."""
    library.kvhal_path_name.argtypes, library.kvhal_path_name.restype = [ctypes.c_int], ctypes.c_char_p
    names = itertools.takewhile(bool, map(library.kvhal_path_name, itertools.count()))
    return [name.decode() for name in names]
