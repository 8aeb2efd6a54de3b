"""`kvhal bench tiers` on real stores."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.test_bench_tiers import report_of
from tests.stores.servers import Valkey, ValkeyCluster, in_own_network

PASSWORD = "never-shown"


def methods(report):
    return [(result["tier"], result["method"]) for result in report["results"]]


@pytest.mark.parametrize("kind", [Valkey, ValkeyCluster])
def test_valkey_is_left_as_it_was(capsys, enter, kind):
    store = enter(kind(password=PASSWORD, tls=True))
    report = report_of(capsys, "--remote-url", store.url, "--size", "64MiB")
    assert methods(report) == [("valkey", "raw socket"), ("valkey", "kvhal")]
    assert {node.call("DBSIZE") for node in getattr(store, "nodes", [store])} == {0}


def test_a_server_that_would_evict_is_left_alone(capsys, enter):
    store = enter(Valkey(password=PASSWORD, maxmemory="40mb", maxmemory_policy="allkeys-lru"))
    store.call("SET", "theirs", "x")
    assert "give a smaller --size" in report_of(capsys, "--remote-url", store.url)["refusals"][0]
    assert store.call("KEYS", "*") == [b"theirs"]


def test_a_server_that_is_away_is_a_failure(capsys, enter):
    (store := enter(Valkey())).kill()
    assert "does not answer" in report_of(capsys, "--remote-url", store.url, status=1)["failures"][0]


MOONCAKE = """
import contextlib, io, json
from kvhal.cli import main
from kvhal.tiers.mooncake import MooncakeTier
from kvhal.tiers import RemoteUrl
from tests.cli.test_bench_tiers import SMALL
from tests.stores.servers import Mooncake

def report(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*SMALL, "--json", "--remote-url", store.url, *flags]) == 0
    return json.loads(output.getvalue())

with Mooncake() as store:
    assert "--assume-room" in report()["refusals"][0]
    assert [result["method"] for result in report("--assume-room")["results"]] == ["batch_get_into", "kvhal"]
    with contextlib.closing(MooncakeTier(RemoteUrl(store.url), 10)) as tier:
        assert tier.clear(None) == 0
"""


def test_mooncake_is_measured_only_if_it_is_said_to_have_room_and_is_left_empty():
    command = in_own_network([sys.executable, "-c", MOONCAKE])
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
