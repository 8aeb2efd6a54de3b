import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
SET_BY_LANES = ("LMCACHE_TRACK_USAGE", "LMCACHE_MUSA_NATIVE_KV_TRANSFER")


@pytest.fixture
def python_reads(monkeypatch):
    """For a test that puts a fault into a tier's `read`, which native code would pass by."""
    from kvhal.tiers.read_queue import ReadQueue

    monkeypatch.setattr(ReadQueue, "submit", lambda *_: False)


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("KVHAL_", "LMCACHE_", "UCM_", "MOONCAKE_")) and name not in SET_BY_LANES:
            monkeypatch.delenv(name)
