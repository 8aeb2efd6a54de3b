"""Other caches' variables that have a meaning here. kvhal's own settings win over them."""

import os
from collections.abc import Callable, Iterator

from kvhal.config import values
from kvhal.errors import SetupError

_MODES = {"auto": "auto", "engine_driven": "worker", "lmcache_driven": "server"}


def from_environment() -> Iterator[tuple[str, str, str]]:
    """The setting, its value, and the variable that gave it. Later ones win."""
    readers: dict[str, Callable[[str], str]] = {
        "LMCACHE_MUSA_HANDLE_TRANSFER": lambda text: "server" if values.switch(text) else "worker",
        "LMCACHE_MP_TRANSFER_MODE": lambda text: _MODES[values.one_of(*_MODES)(text)],
    }
    for variable, read in readers.items():
        if text := os.environ.get(variable, "").strip():
            try:
                mode = read(text)
            except ValueError as error:
                raise SetupError(f"the variable {variable} is {text!r}: {error}") from None
            if mode != "auto":
                yield "transfer_mode", mode, variable
