import logging

import pytest

from kvhal import Cache, SetupError
from kvhal.config import load_settings
from kvhal.store.sizing import available_host_bytes, pool_size

GIB = 1 << 30


def v2(folder, limit, used, inactive=None):
    files = {f"{folder}/memory.max": limit, f"{folder}/memory.current": used}
    return files | ({f"{folder}/memory.stat": f"anon 5\ninactive_file {inactive}"} if inactive else {})


V1 = {
    "memory/job/memory.limit_in_bytes": 4 * GIB,
    "memory/job/memory.usage_in_bytes": 3 * GIB,
    "memory/job/memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB}",
}


@pytest.mark.parametrize(
    ("membership", "files", "gib"),
    [
        pytest.param("0::/", v2(".", "max", GIB), 64, id="no limit"),
        pytest.param("0::/", v2(".", 8 * GIB, 3 * GIB, GIB), 6, id="page cache counts as spare"),
        pytest.param("0::/", v2(".", 8 * GIB, 3 * GIB), 5, id="no statistics"),
        pytest.param("0::/a/b:c", v2("a/b:c", 9 * GIB, GIB) | v2("a", 4 * GIB, GIB), 3, id="tighter parent"),
        pytest.param("0::/host/path", v2(".", 2 * GIB, GIB), 1, id="a container sees only its own"),
        pytest.param("0::/", v2(".", GIB, 2 * GIB), 0, id="over its limit"),
        pytest.param("0::/", v2(".", 999 * GIB, GIB), 64, id="the host is tighter"),
        pytest.param("5:cpu:/x\n4:memory:/job", V1, 2, id="version 1"),
        pytest.param(None, {}, 64, id="no control groups"),
    ],
)
def test_available_memory_under_control_groups(tmp_path, membership, files, gib):
    tree = {f"groups/{name}": content for name, content in files.items()}
    tree["proc/meminfo"] = f"MemTotal: 1 kB\nMemAvailable: {64 << 20} kB"
    for name, content in (tree | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert available_host_bytes(tmp_path / "proc", tmp_path / "groups") == gib * GIB


def test_the_default_is_a_capped_quarter_divided_between_ranks():
    assert [pool_size(None, ranks, 64 * GIB) for ranks in (1, 8)] == [16 * GIB, 2 * GIB]
    assert pool_size(None, 1, 2048 * GIB) == 32 * GIB


def test_a_pool_that_the_host_cannot_hold_is_refused(cpu):
    with pytest.raises(SetupError, match=r"memory_size is 900 TiB.*lower it"):
        Cache(cpu, memory_size="900TiB")


def test_eight_engines_divide_one_limit_and_log_the_total(cpu, caplog):
    caplog.set_level(logging.INFO, "kvhal")
    with Cache.for_rank(cpu, load_settings({"memory_size": "8MiB"}), 8) as cache:
        assert cache.stats()["pool_bytes"] == 1 << 20
    assert "8 MiB in total for 8 engines" in caplog.text
