"""The hardware lane, on the CPU, in a Python that has little but torch."""

import json
import platform
import shutil
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from kvhal.hal import kernel_names, open_device
from tests.install.machine import Machine, run

CARRIED = ("msgspec", "xxhash")


@pytest.fixture
def lane(checkout, tmp_path):
    bare = Machine(tmp_path / "bare", without=(*CARRIED, "pytest", "hatchling", "rich", "pip", "numpy"))
    copy = shutil.copytree(checkout, tmp_path / "checkout")

    def run_lane(name, status, *, carried=CARRIED):
        (wheels := copy / "build/wheels").mkdir(parents=True)
        for package in map(distribution, carried):
            with zipfile.ZipFile(wheels / f"{package.name}-{package.version}-py3-none-any.whl", "w") as wheel:
                for file in filter(lambda file: file.suffix != ".pyc", package.files):
                    wheel.write(file.locate(), file)
        variables = {"PYTHON": bare.python, "OUT": tmp_path / "out", "KVHAL_TRANSFER": "a-private-setting"}
        ended = run(
            copy / "ci/test",
            name,
            "--",
            "--size-mib=32",
            "--tokens=256",
            cwd=tmp_path,
            status=status,
            **variables,
        )
        [report] = (tmp_path / "out").iterdir()
        return json.loads(report.read_text()), ended.stdout

    return run_lane


def test_it_passes_on_a_real_device(lane):
    report, shown = lane("cpu", 0)
    assert (report["passed"], report["native"]["libhost_copy.so"]) == (True, "built")
    results = {name: step["result"] for name, step in report["steps"].items()}
    assert results["conformance"]["passed"] > 0 == results["conformance"]["failed"]
    used = results["round trip"]["kernels_used"]
    assert used == {"auto": ["native"], "native": ["native"], "torch": ["torch"]}
    assert {result["method"] for result in results["benchmark"]["results"]} == {"memcpy", "native", "torch"}
    assert list(results["benchmark"]["kernels"]) == kernel_names()
    rows = results["restores"]["rows"]
    assert {row["unit"] for row in rows} == {"GB/s", "ms"}
    assert all(row["met"] is not None and f"| {row['measure']} | kvhal: " in shown for row in rows)
    assert "| vLLM is not installed | ahead of all | not measured |" in shown
    assert open_device("cpu").info.identity not in json.dumps(report)


def test_it_fails_without_the_device(lane):
    report, shown = lane("musa", 1)
    assert (report["passed"], list(report["steps"])) == (False, ["probe"])
    assert "torch_musa is not installed" in report["failure"]
    assert report["failure"] in shown


def test_it_names_the_package_to_bring(lane):
    report, _ = lane("cpu", 1, carried=["msgspec"])
    assert report["failure"].startswith("this Python lacks xxhash,")
    assert "pip download" in report["failure"]


@pytest.fixture
def hardware(monkeypatch, checkout):
    monkeypatch.syspath_prepend(checkout / "ci")
    return __import__("hardware")


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("import time; time.sleep(600)", "stopped after 2 s"),
        ("print('{\"failed\": 1}'); raise SystemExit(1)", "status 1"),
        ("print('no result')", "status 0"),
    ],
)
def test_a_step_that_hangs_fails_or_says_nothing_does_not_pass(hardware, tmp_path, code, ending):
    (tmp_path / "step.py").write_text(code)
    step = hardware.run_step(tmp_path, "cpu", ["step"], 2 if "sleep" in code else 60)
    assert (step["passed"], step["ending"]) == (False, ending)


def test_a_step_that_is_stopped_may_first_stop_its_servers(hardware, tmp_path):
    handler = "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), sys.exit('servers stopped')))"
    (tmp_path / "step.py").write_text(f"import signal, sys, time; {handler}; time.sleep(600)")
    step = hardware.run_step(tmp_path, "cpu", ["step"], 2)
    assert (step["passed"], step["log"]) == (False, "servers stopped\n")


def test_messages_lose_what_names_the_machine(hardware, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "cuda")
    monkeypatch.setattr(Path, "home", lambda: Path("/home/someone"))
    report = {
        "platform": "cuda",
        "device": {"identity": "GPU-1234", "name": "Some GPU"},
        "logs": [f"GPU-1234 on cuda failed in {tmp_path}/a.py", "/home/someone/libcudart.so"],
    }
    assert hardware.without_private(report, tmp_path) == {
        "platform": "cuda",
        "device": {"name": "Some GPU"},
        "logs": ["<device> on <host> failed in <site>/a.py", "~/libcudart.so"],
    }
