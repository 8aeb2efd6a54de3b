"""What the connector settles, refuses or puts off while an engine starts."""

import contextlib
import logging
import sys
import time
from types import SimpleNamespace

import pytest

from kvhal import SetupError
from kvhal.config import load_settings
from kvhal.sidecar.client import PING_S
from kvhal.sidecar.server import Sidecar
from tests.connectors.vllm_simulation.engine import (
    CHUNK,
    PROMPT,
)
from tests.engine.rig import eventually


def test_the_failure_policy_becomes_recompute_and_that_is_logged(start_engine, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("kvhal"), "propagate", True)
    with caplog.at_level(logging.INFO, "kvhal"):
        engine = start_engine(ranks=2, memory_size="2MiB")
    assert engine.scheduler.recompute_kv_load_failures
    assert "kv_load_failure_policy to recompute" in caplog.text
    engine.serve(PROMPT)
    assert engine.scheduler.connector._scheduler.meter.totals()["pool_bytes"] == 2 << 20
    assert "2 MiB for this engine's ranks on this host" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory_sise": "1GiB"}, "did you mean memory_size"),
        ({"memory_size": 8}, "no unit"),
        ({"memory_size": "4KiB"}, "raise memory_size"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused_at_start(start_engine, settings, message):
    with pytest.raises(SetupError, match=message):
        start_engine(**settings)


def test_a_late_sidecars_pool_is_pinned_only_once_graphs_have_been_captured(start_engine, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "socket"
    engine = start_engine(ranks=1, server=str(path))
    with contextlib.closing(Sidecar(path, load_settings({"memory_size": "1MiB"}))) as sidecar:
        eventually(lambda: sidecar.connections)  # The scheduler's, which pins nothing.
        time.sleep(3 * PING_S)
        assert not engine.ranks[0].device.pinned
        engine.serve([3])
        eventually(lambda: engine.caches[0].stats()["tier_healthy.sidecar"])
        assert engine.ranks[0].device.pinned
        engine.serve(PROMPT)
        engine.forget_device_cache()
        assert engine.serve(PROMPT) == {"memory": 4 * CHUNK}


def test_vllm_ascend_is_told_not_to_migrate_the_pool(start_engine, monkeypatch):
    told = []
    binding = SimpleNamespace(register_pinned_host_memory=lambda: told.append(True))
    monkeypatch.setitem(sys.modules, "vllm_ascend.cpu_binding", binding)
    start_engine(ranks=1)
    assert told == [True]
