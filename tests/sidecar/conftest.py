import contextlib
import tempfile
import threading
from pathlib import Path

import pytest

from kvhal.cli.serve import share_opener
from kvhal.config import load_settings
from kvhal.engine.transfer import Transfer
from kvhal.hal import open_device
from kvhal.sidecar.server import Sidecar
from tests.engine.conftest import one_torch_thread, open_rig  # noqa: F401
from tests.engine.rig import WAIT_S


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


@pytest.fixture
def late_copy(monkeypatch):
    """Holds back this process's next copy, after its lease. Returns events: it is held, and it may go."""
    launch, held, go = Transfer._launch, threading.Event(), threading.Event()

    def late(*arguments):
        monkeypatch.setattr(Transfer, "_launch", launch)
        held.set()
        go.wait(WAIT_S)
        launch(*arguments)

    yield lambda: monkeypatch.setattr(Transfer, "_launch", late) or (held, go)
    go.set()
