import json
import os
import shutil
import signal
from collections import namedtuple

import pytest

from kvhal.bench.workload import PagedKv
from kvhal.cli import main
from kvhal.hal import load_kernel, open_device
from kvhal.tiers.disk import DiskTier
from tests.engine.rig import Rig, tokens_of

SMALL = ["bench", "tiers", "--platform", "cpu", "--size", "32MiB", "--rounds", "1"]


def report_of(capsys, *arguments, status=0):
    assert main([*SMALL, "--json", *map(str, arguments)]) == status
    return json.loads(capsys.readouterr().out)


def contents(folder):
    return {
        path: path.is_file() and (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*")
    }


@pytest.fixture
def folder(tmp_path):
    """A tier in use, which must end as it began."""
    with Rig(open_device("cpu"), disk_path=tmp_path / "kv") as rig:
        rig.store(tokens_of(1, 4))
    before = contents(tmp_path / "kv")
    yield tmp_path / "kv"
    assert contents(tmp_path / "kv") == before


def test_a_configured_disk_is_measured_whatever_its_limit(capsys, folder, monkeypatch):
    monkeypatch.setenv("KVHAL_DISK_PATH", str(folder))
    monkeypatch.setenv("KVHAL_DISK_SIZE", "2MiB")
    *limits, ours = report_of(capsys)["results"]
    assert (ours["tier"], ours["method"], ours["size_bytes"], len(limits)) == ("disk", "kvhal", 32 << 20, 2)
    fastest = max(limit["gb_per_s"]["median"] for limit in limits)
    assert ours["ratio"]["median"] == pytest.approx(ours["gb_per_s"]["median"] / fastest)


def test_a_flag_replaces_the_configured_tiers_and_the_table_and_plot_name_it(capsys, folder, monkeypatch):
    drawn = []
    monkeypatch.setenv("KVHAL_REMOTE_URL", "unknown://")
    monkeypatch.setattr("kvhal.bench.plot.check_can_draw", lambda path: None)
    monkeypatch.setattr("kvhal.bench.plot.draw", lambda path, title, panels: drawn.extend(panels))
    assert main([*SMALL, "--disk-path", str(folder), "--plot", "tiers.svg"]) == 0
    rows = [[cell.strip() for cell in line.split("│")[1:3]] for line in capsys.readouterr().out.splitlines()]
    assert ["disk", "kvhal"] in rows
    assert [(panel.title, len(panel.bars)) for panel in drawn] == [("disk", 3)]


def test_it_takes_no_room_that_a_tier_with_no_size_needs_for_what_it_holds(capsys, folder, monkeypatch):
    usage = namedtuple("usage", "free")((32 << 20) + 8192)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    report = report_of(capsys, "--disk-path", folder)
    assert report["results"] == []
    assert "give a smaller --size" in report["refusals"][0]


def test_wrong_bytes_get_no_speed(capsys, folder, monkeypatch):
    native = load_kernel(open_device("cpu"), "native")[0]
    launch = native.launch
    monkeypatch.setattr(
        native, "launch", lambda plan, to: plan.direction.value == "scatter" or launch(plan, to)
    )
    report = report_of(capsys, "--disk-path", folder, status=1)
    assert (report["results"], report["failures"]) == ([], ["disk: a restore gave wrong bytes"])


def test_a_miss_gets_no_speed(capsys, folder, monkeypatch, python_reads):
    monkeypatch.setattr(DiskTier, "read", lambda *_: None)
    report = report_of(capsys, "--disk-path", folder, status=1)
    assert (report["results"], report["failures"]) == ([], ["disk: a restore stopped at token 0: missing"])


def test_its_records_go_when_it_is_terminated(folder, monkeypatch):
    monkeypatch.setattr(PagedKv, "clear", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main([*SMALL, "--disk-path", str(folder)])


def test_it_needs_a_tier(capsys):
    assert main(SMALL) == 2
    assert "give --disk-path or --remote-url" in capsys.readouterr().err
