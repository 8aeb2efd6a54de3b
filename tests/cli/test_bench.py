import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kvhal.bench.workload import LAYOUTS
from kvhal.cli import main
from kvhal.hal import CopyPlan, Direction, load_kernel, open_device

SMALL = ["bench", "kernels", "--platform", "cpu", "--size", "32MiB", "--rounds", "3"]


@pytest.fixture
def native():
    return load_kernel(open_device("cpu"), "native")[0]


def report_of(capsys, *arguments, status=0):
    assert main([*SMALL, "--json", *arguments]) == status
    return json.loads(capsys.readouterr().out)


def measured(report, method):
    return [(row["layout"], row["direction"]) for row in report["results"] if row["method"] == method]


def test_the_layouts_are_those_of_their_models():
    token_bytes = {layout.name: layout.chunk_bytes // 256 for layout in LAYOUTS}
    assert token_bytes == {"llama": 131_072, "mla": 70_272, "mla-fp8": 48_068}


def test_every_kernel_is_measured_both_ways_on_every_layout(capsys):
    threads = torch.get_num_threads()
    report = report_of(capsys, "--threads", "3")
    copies = [(layout, way) for layout in ("llama", "mla", "mla-fp8") for way in ("gather", "scatter")]
    assert [measured(report, method) for method in ("memcpy", "native", "torch")] == [copies] * 3
    assert (report["evidence"], report["threads"], report["failures"]) == ("hardware", 3, [])
    for row in report["results"]:
        assert 0 < row["gb_per_s"]["low"] <= row["gb_per_s"]["median"] <= row["gb_per_s"]["high"]
        assert 16 << 20 < row["size_bytes"] <= 32 << 20
    assert torch.get_num_threads() == threads


def test_speed_and_ratio_come_from_the_clock(capsys, native, monkeypatch):
    """On a clock where anything takes 1 s, and the native kernel 3 s more."""
    now, launch = [0.0], native.launch

    def clock():
        now[0] += 1
        return now[0]

    def slow(plan, stream):
        now[0] += 3
        launch(plan, stream)

    monkeypatch.setattr("kvhal.bench.timing.time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(native, "launch", slow)
    limit, slowed = report_of(capsys)["results"][:2]
    assert (limit["gb_per_s"]["median"], limit["ratio"]["median"]) == ((32 << 20) / 1e9, 1)
    assert (slowed["gb_per_s"]["median"], slowed["ratio"]["median"]) == ((8 << 20) / 1e9, 0.25)


def test_the_table_names_results_and_refusals(capsys, native, monkeypatch):
    monkeypatch.setattr(native, "refusal", lambda plan: "[odd]" if len(plan.table.pages) > 61 else None)
    assert main(SMALL) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in line.split("│")[1:4]] for line in lines]
    assert ["llama", "scatter", "native"] in rows
    assert ["mla-fp8", "gather", "torch"] in rows
    assert ["mla-fp8", "gather", "native"] not in rows
    assert any(line.startswith("not measured: native, mla-fp8 gather") for line in lines)
    assert "[odd]" in "".join(lines)


def test_wrong_bytes_are_a_failure_and_get_no_speed(capsys, native, monkeypatch):
    launch = native.launch

    def faulty(plan, stream):
        """A gather misses a block. A scatter is whole, but also writes one byte of a block not its own."""
        ids, pages = list(plan.block_ids), plan.table.pages[-1]
        if plan.direction is Direction.TO_HOST:
            ids[-1] = -1
        else:
            other = min(set(range(pages.blocks)) - set(ids))
            pages.memory[pages.offset + other * pages.block_stride] = 1
        launch(CopyPlan(plan.direction, plan.table, ids, plan.host, plan.slot_offsets), stream)

    monkeypatch.setattr(native, "launch", faulty)
    report = report_of(capsys, status=1)
    assert len(report["failures"]) == len(measured(report, "torch")) == 6
    assert report["failures"][0] == "native, llama gather: wrong bytes"
    assert not measured(report, "native")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--platform", "sim"], "sim:0 is simulated"),
        (["--platform", "tpu"], "there is no platform 'tpu'"),
        (["--size", "1MiB"], "give at least 32MiB"),
        (["--size", "900TiB"], "give a smaller one"),
    ],
)
def test_it_refuses_what_it_cannot_measure(capsys, arguments, message):
    assert main([*SMALL, *arguments]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out


@pytest.mark.parametrize("arguments", [["--size", "512"], ["--threads", "0"], ["--rounds", "many"]])
def test_a_bad_argument_is_named(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main([*SMALL, *arguments])
    cause = ": it has no unit" if arguments[0] == "--size" else " is not"
    assert f"{arguments[0]}: {arguments[1]!r}{cause}" in capsys.readouterr().err


def test_it_refuses_a_runtime_with_no_hardware_behind_it(capsys, monkeypatch):
    device = open_device("cpu")
    monkeypatch.setattr(device, "info", replace(device.info, physical=False))
    assert main(SMALL) == 2
    assert "no hardware was seen behind cpu:0" in capsys.readouterr().err
