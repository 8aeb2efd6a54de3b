import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("KVHAL_", "LMCACHE_", "UCM_", "MOONCAKE_")) and name != "LMCACHE_TRACK_USAGE":
            monkeypatch.delenv(name)
