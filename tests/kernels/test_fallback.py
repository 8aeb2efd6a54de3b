"""`auto` passes over a native library that is missing or bad, and says why. By name, that is an error."""

import logging
import subprocess
from pathlib import Path

import pytest

from kvhal.hal import Copier, State, UnavailableError, load_kernel, open_device
from kvhal_kernels import library
from tests.kernels.harness import check, plan_of
from tests.kernels.model import large_case

SOURCES = library.FOLDER / "csrc"


def missing(path):
    pass


def truncated(path):
    path.write_bytes(b"\x7fELF")


def compiled_with(old, new):
    def build(path):
        source = (SOURCES / "host_copy.c").read_text()
        assert old in source
        command = ["cc", "-shared", "-fPIC", "-pthread", "-I", SOURCES, "-o", path, "-x", "c", "-"]
        subprocess.run(command, input=source.replace(old, new), text=True, check=True)

    return build


@pytest.fixture
def device(monkeypatch):
    """One that has yet to try its kernels."""
    device = open_device("cpu")
    monkeypatch.setattr(device, "loaded_kernels", {})
    return device


def test_auto_takes_the_native_kernel(device):
    assert Copier(device).kernel_for(plan_of(large_case(True, 8), device)).name == "native"


@pytest.mark.parametrize(
    ("make", "state", "reason"),
    [
        (missing, State.ABSENT, "libhost_copy.so is missing"),
        (truncated, State.BROKEN, "did not load"),
        (compiled_with("kvhal_abi_version", "another_name"), State.BROKEN, "undefined symbol"),
        (compiled_with("return KVHAL_ABI_VERSION", "return 999"), State.BROKEN, "ABI version 999"),
        (compiled_with("run < pages->repeat", "run < 1"), State.BROKEN, "gather leaves wrong bytes"),
    ],
    ids=["missing", "truncated", "foreign", "another ABI", "wrong bytes"],
)
def test_a_bad_library(device, make, state, reason, tmp_path, monkeypatch, caplog):
    make(tmp_path / "libhost_copy.so")
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    assert_falls_back(device, state, reason, caplog)


def test_the_reason_that_the_build_recorded(device, tmp_path, monkeypatch, caplog):
    """It holds even though another install of the checkout has left a library there."""
    record = Path(tmp_path, "kvhal-0.dist-info", "extra_metadata", "host_copy.absent")
    record.parent.mkdir(parents=True)
    record.write_text("no C compiler was found")
    load_kernel(device, "torch")  # Entry points are read now, from the real install.
    monkeypatch.syspath_prepend(tmp_path)
    assert_falls_back(device, State.ABSENT, "no C compiler was found", caplog)


def assert_falls_back(device, state, reason, caplog):
    logger = logging.getLogger("kvhal.hal.copier")
    logger.addHandler(caplog.handler)  # A command run earlier may have stopped records from propagating.
    try:
        with caplog.at_level(logging.INFO, logger.name):
            copier = Copier(device)
    finally:
        logger.removeHandler(caplog.handler)
    assert any(f"native kernel is {state.value}" in line and reason in line for line in caplog.messages)
    case = large_case(True, run_bytes=300)
    assert copier.kernel_for(plan_of(case, device)).name == "torch"
    check(case, device, copier.copy)
    with pytest.raises(UnavailableError, match=f"native kernel is {state.value}.*{reason}"):
        Copier(device, "native")
