"""Modules that need vLLM are left out where it is missing, so a vLLM lane runs this file too."""

import json
import os
import subprocess
import sys
from pathlib import Path


def watch(*packages, **variables):
    command = [sys.executable, Path(__file__).with_name("watch_imports.py"), *packages]
    output = subprocess.check_output(command, env={**os.environ, **variables}, text=True)
    return json.loads(output.splitlines()[-1])


def test_importing_starts_no_thread_and_touches_no_device():
    seen = watch("kvhal", "kvhal_backends", "kvhal_kernels")
    assert {"kvhal.engine.cache", "kvhal_backends.ascend", "kvhal_kernels.native"} <= set(seen["imported"])
    assert seen["effects"] == []


def test_the_watch_would_see_it(tmp_path):
    (tmp_path / "eager.py").write_text(
        "import ctypes, threading\nthreading.Thread().start()\nctypes.CDLL(None)"
    )
    assert watch("eager", PYTHONPATH=str(tmp_path))["effects"] == [
        "eager: thread.start",
        "eager: ctypes.dlopen",
    ]


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "kvhal", "--help"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "probe" in ended.stdout
    assert loaded & {"kvhal.cli", "torch"} == {"kvhal.cli"}
