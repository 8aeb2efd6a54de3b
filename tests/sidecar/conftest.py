import contextlib
import tempfile
from pathlib import Path

import pytest

from kvhal.cli.serve import share_opener
from kvhal.config import load_settings
from kvhal.hal import open_device
from kvhal.sidecar.server import Sidecar
from tests.engine.conftest import one_torch_thread, open_rig  # noqa: F401


@pytest.fixture
def folder():
    """pytest's own folders can be too long for a socket's path."""
    with tempfile.TemporaryDirectory(prefix="kvhal-") as name:
        yield Path(name)


@pytest.fixture
def cpu():
    return open_device("cpu")


@pytest.fixture
def open_sidecar(folder):
    """In this process, for tests that neither kill nor stop it."""
    with contextlib.ExitStack() as stack:

        def start(group=None, **settings):
            loaded = load_settings({"memory_size": "1MiB", **settings})
            return stack.enter_context(
                contextlib.closing(Sidecar(folder / "socket", loaded, group, share_opener(loaded)))
            )

        yield start
