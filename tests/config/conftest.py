import os
import tempfile
from pathlib import Path

import pytest

from kvhal.config.peers import ports
from kvhal.config.settings import log_once


@pytest.fixture(autouse=True)
def no_outside_peers(monkeypatch):
    """Gives the folder under which ports name sockets; pytest's own can be too long for a socket's path."""
    for name in [name for name in os.environ if name.startswith(("LMCACHE_", "UCM_", "MOONCAKE_"))]:
        monkeypatch.delenv(name)
    log_once.cache_clear()
    with tempfile.TemporaryDirectory(prefix="kvhal-") as name:
        monkeypatch.setattr(ports, "ROOT", Path(name))
        yield Path(name)


@pytest.fixture
def use_file(tmp_path, monkeypatch):
    def use_file(content, owner="kvhal"):
        file = tmp_path / f"{owner}.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        monkeypatch.setenv(f"{owner.upper()}_CONFIG_FILE", str(file))
        return file

    return use_file
