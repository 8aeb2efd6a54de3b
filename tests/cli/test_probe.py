import json
import os
import subprocess
import sys

import pytest

from kvhal.cli import main
from kvhal.hal import Device, Feature, HalError, kernel_names, platforms, registry
from kvhal_backends.sim import SimDevice, SimEvent, SimStream
from kvhal_kernels.reference import TorchKernel


@pytest.fixture
def sim_only(monkeypatch):
    """A fresh simulated device and the reference kernel: no second process, so it is quick."""
    backends = {"sim": SimDevice}
    monkeypatch.setattr(registry, "backends", lambda: backends)
    monkeypatch.setattr(registry, "kernels", lambda: {"torch": TorchKernel})
    monkeypatch.setattr(Device, "_opened", {})
    monkeypatch.setenv("KVHAL_PLATFORM", "sim")
    return backends


def probe(capsys, code):
    assert main(["probe", "--json"]) == code
    return json.loads(capsys.readouterr().out)


def test_this_machine(capsys):
    report = probe(capsys, 0)
    assert set(report["platforms"]) == set(platforms())
    assert all(found["reason"] for found in report["platforms"].values() if found["state"] != "works")
    assert set(report["versions"]) == {"kvhal", "python", "torch"}
    cpu, sim = report["platforms"]["cpu"], report["platforms"]["sim"]
    assert {name: found["state"] for name, found in cpu["capabilities"].items()} == {
        "streams_and_copies": "works",
        **{feature.value: "works" for feature in Feature},
        "pinned_host_memory": "absent",
    }
    assert list(cpu["kernels"]) == kernel_names()
    hashing = {name: found["state"] for name, found in cpu["hash_kernels"].items()}
    assert hashing == {"native": "works", "triton": "absent", "torch": "works"}
    assert cpu["auto_kernel"] == next(
        name for name, found in cpu["kernels"].items() if found["state"] == "works"
    )
    assert min(cpu["kernels"]["torch"][speed] for speed in ("to_host_gb_per_s", "to_device_gb_per_s")) > 0
    assert (cpu["evidence"], sim["evidence"]) == ("hardware", "simulated")
    findings = (*sim["kernels"].values(), *sim["capabilities"].values())
    assert {(found["to_host_gb_per_s"], found["to_device_gb_per_s"]) for found in findings} == {(None, None)}


def test_settings_select(sim_only, monkeypatch, capsys):
    monkeypatch.setenv("KVHAL_TRANSFER", "torch")
    report = probe(capsys, 0)
    assert report["asked"] == {"platform": "sim", "transfer": "torch"}
    assert report["selected"] == {"platform": "sim", "kernel": "torch"}


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("KVHAL_TRANSFER", "fats", "there is no kernel 'fats'"),
        ("KVHAL_PLATFORM", "gpu", "there is no platform 'gpu'"),
        ("KVHAL_TRANSFR", "torch", "not a setting"),
    ],
)
def test_an_unusable_choice_exits_1_with_the_whole_report(
    sim_only, monkeypatch, capsys, variable, value, reason
):
    monkeypatch.setenv(variable, value)
    report = probe(capsys, 1)
    [problem] = report["problems"]
    assert variable in problem
    assert reason in problem
    assert (report["selected"], report["platforms"]["sim"]["state"]) == (None, "works")


def test_a_feature_that_is_offered_and_fails_is_broken(sim_only, monkeypatch, capsys):
    seconds = SimEvent._seconds_since
    monkeypatch.setattr(SimEvent, "_seconds_since", lambda end, start: 0 * seconds(end, start))
    sim = probe(capsys, 1)["platforms"]["sim"]
    assert (sim["state"], sim["capabilities"]["event_timing"]["state"]) == ("works", "broken")
    assert "were timed at 0 s" in sim["capabilities"]["event_timing"]["reason"]


def test_a_kernel_that_moves_no_bytes_is_broken_and_not_selected(sim_only, monkeypatch, capsys):
    monkeypatch.setattr(TorchKernel, "launch", lambda kernel, plan, stream: None)
    report = probe(capsys, 1)
    sim = report["platforms"]["sim"]
    assert (sim["kernels"]["torch"]["state"], report["selected"]) == ("broken", None)


def test_a_device_that_ignores_waits_is_broken(sim_only, monkeypatch, capsys):
    monkeypatch.setattr(SimStream, "_wait", lambda stream, event: None)
    report = probe(capsys, 1)
    assert (report["platforms"]["sim"]["state"], report["selected"]) == ("broken", None)


def test_text_from_outside_stays_text_and_fits_80_columns(sim_only, capsys):
    sim_only["odd"] = HalError("[bold]no[/red] :smile: \x1b[2J driver\nat " + "/long" * 40)
    assert main(["probe"]) == 1
    shown = capsys.readouterr().out
    assert "odd      broken  [bold]no[/red] :smile:" in shown
    assert "\x1b" not in shown
    assert max(map(len, shown.splitlines())) <= 80
    assert "Selected: platform sim, kernel torch (platform = sim)" in shown
    assert "GB/s" not in shown


def test_a_plug_in_that_breaks_torch_is_named_with_the_remedy(tmp_path):
    (tmp_path / "torch_odd.py").write_text("raise ImportError('libodd.so: cannot open shared object file')")
    (info := tmp_path / "torch_odd-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: torch_odd\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_odd = torch_odd:load\n")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    ended = subprocess.run(
        [sys.executable, "-m", "kvhal", "probe"], env=environment, capture_output=True, text=True
    )
    assert (ended.returncode, ended.stderr) == (1, "")
    for part in ("libodd.so: cannot open", "the plug-in torch_odd", "TORCH_DEVICE_BACKEND_AUTOLOAD=0"):
        assert part in " ".join(ended.stdout.split())
    ended = subprocess.run(
        [sys.executable, "-m", "kvhal", "conform"], env=environment, capture_output=True, text=True
    )
    assert ended.returncode == 2
    assert ended.stderr.startswith("kvhal conform: torch does not import; `kvhal probe` names")


@pytest.mark.parametrize(
    ("preferred", "shown"),
    [
        ("sim", "Built for: sim Selected: platform sim, kernel torch (as built)"),
        (
            "gone",
            "Built for: gone, which cannot be used here: there is no platform 'gone'; use one of sim "
            "Selected: platform sim, kernel torch (detected)",
        ),
    ],
)
def test_the_platform_that_it_was_built_for(sim_only, monkeypatch, capsys, preferred, shown):
    monkeypatch.delenv("KVHAL_PLATFORM")
    monkeypatch.setattr(SimDevice, "detected", preferred == "gone")
    monkeypatch.setattr(registry, "preferred_platform", lambda: preferred)
    registry._is_present.cache_clear()
    assert main(["probe"]) == 0
    assert " ".join(capsys.readouterr().out.split()).endswith(shown)
