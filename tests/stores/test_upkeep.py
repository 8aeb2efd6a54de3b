"""`kvhal status` and `kvhal clear` on real stores."""
# ruff: noqa: F811 - the fixtures are imported

import json
import subprocess
import sys
from pathlib import Path

import pytest

from kvhal.hal import open_device
from tests.cli.upkeep import PROMPT, column, fill, kvhal  # noqa: F401
from tests.engine.rig import RECORD_BYTES, Rig, records_in
from tests.sidecar.conftest import folder, open_sidecar  # noqa: F401
from tests.stores.servers import Mooncake, Valkey, in_own_network

PASSWORD = "never-shown"


@pytest.fixture
def store(enter):
    return enter(Valkey(password=PASSWORD))


def test_it_is_listed_and_only_kvhals_keys_are_cleared(kvhal, store, monkeypatch):
    others = [b"kvhal-v1:notes", b"session"]
    for name in others:
        store.call("SET", name, "mine")
    for model in ("first", "second"):
        fill(remote_url=store.url, model=model)
    monkeypatch.setenv("KVHAL_REMOTE_URL", store.url)
    before = sorted(store.call("KEYS", "*"))
    report = kvhal("status", "--json")
    assert column(report, "used_bytes") == {"valkey": 8 * RECORD_BYTES}
    assert {row["model"]: row["records"]["valkey"] for row in report["namespaces"]} == {
        "first": 4,
        "second": 4,
    }
    assert PASSWORD not in kvhal("status") + str(report)
    assert sorted(store.call("KEYS", "*")) == before
    assert column(kvhal("clear", "--model", "first", "--yes", "--json"), "deleted_records") == {"valkey": 4}
    assert [row["model"] for row in kvhal("status", "--json")["namespaces"]] == ["second"]
    kvhal("clear", "--yes")
    assert sorted(store.call("KEYS", "*")) == others


def test_a_sidecar_clears_all_three_tiers(kvhal, store, cpu, folder, open_sidecar, open_rig):
    open_sidecar(disk_path=folder, remote_url=store.url)
    rig, place = open_rig(cpu, server=folder / "socket"), ("--server", folder / "socket", "--json")
    rig.store(PROMPT)
    kvhal("clear", *place, "--yes", "--tier", "memory", "--tier", "disk")
    assert column(kvhal("status", *place), "records") == {"memory": 0, "disk": 0, "valkey": 4}
    assert rig.restore(PROMPT).tokens_by_tier == {"valkey": len(PROMPT)}
    assert rig.cache.flush()
    assert column(kvhal("clear", *place, "--yes"), "deleted_records") == {"memory": 4, "disk": 4, "valkey": 4}
    assert rig.restore(PROMPT).tokens == 0
    assert rig.cache.flush()
    assert (store.call("DBSIZE"), records_in(folder)) == (0, [])


@pytest.mark.parametrize("fault", ["kill", "stop"])
def test_a_store_that_is_down_is_a_failure_and_the_disk_is_still_cleared(kvhal, store, folder, fault):
    fill(disk_path=folder, remote_url=store.url)
    getattr(store, fault)()
    places = ("--disk-path", folder, "--remote-url", store.url, "--timeout", "1500ms", "--json")
    report = kvhal("clear", *places, "--yes", code=1)
    assert column(report, "deleted_records") == {"disk": 4, "valkey": None}
    assert [name for name, problem in column(report, "problem").items() if problem] == ["valkey"]
    assert PASSWORD not in str(report)


def test_a_user_who_may_not_delete_is_told(kvhal, store):
    fill(remote_url=store.url)
    store.call("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+@all", "-@write")
    url = store.url.replace(f":{PASSWORD}@", "reader:secret@")
    assert column(kvhal("status", "--remote-url", url, "--json"), "records") == {"valkey": 4}
    assert "permission" in kvhal("clear", "--remote-url", url, "--yes", code=1)
    assert store.call("DBSIZE") == 12


def test_mooncake_cannot_be_listed_so_a_clear_by_model_is_a_failure(folder):
    command = in_own_network([sys.executable, "-m", "tests.stores.test_upkeep", folder])
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=300)


def on_mooncake(folder):
    def kvhal(*words, code=0):
        command = [sys.executable, "-m", "kvhal", *words, "--remote-url", store.url, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == code, done.stdout + done.stderr
        return json.loads(done.stdout)

    with Mooncake(32 << 20) as store:
        for model in ("first", "second"):
            fill(disk_path=folder, remote_url=store.url, model=model)
        assert column(kvhal("status"), "records") == {"mooncake": None}
        report = kvhal("clear", "--disk-path", folder, "--model", "first", "--yes", code=1)
        assert column(report, "deleted_records") == {"disk": 4, "mooncake": 4}
        assert "clear it without --model" in column(report, "problem")["mooncake"]
        with Rig(open_device("cpu"), remote_url=store.url, model="second") as rig:
            assert rig.shard.lookup(PROMPT) == len(PROMPT)
            assert column(kvhal("clear", "--yes"), "deleted_records") == {"mooncake": 4}
            assert rig.shard.lookup(PROMPT) == 0


if __name__ == "__main__":
    on_mooncake(sys.argv[1])
