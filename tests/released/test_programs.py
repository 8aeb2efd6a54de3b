"""Programs that were written for a release run on today's code."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.released import manual
from tests.released.processes import variables
from tests.released.snapshots import RELEASES

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
ENTRY_POINTS = """
[kvhal.backends]
toy = kvhal_toy:ToyDevice
[kvhal.kernels]
memmove = kvhal_toy:MemmoveKernel
[kvhal.tiers]
sqlite = kvhal_sqlite:SqliteTier
"""


@pytest.mark.parametrize("page", ["hal", "python-api", "tensors"])
def test_the_manuals_examples_run(release, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "torch" in manual.run(release, page)


def test_a_backend_a_kernel_and_a_tier_of_other_packages_serve(release, tmp_path):
    tier, contract = manual.examples(release, "tiers")
    (tmp_path / "kvhal_sqlite.py").write_text(tier)
    (tmp_path / "kvhal_toy.py").write_text((release / "manual/kvhal_toy.txt").read_text())
    (information := tmp_path / "others-1.dist-info").mkdir()
    (information / "METADATA").write_text("Name: others\nVersion: 1\n")
    (information / "entry_points.txt").write_text(ENTRY_POINTS)
    program = contract + Path(__file__).with_name("on_other_packages.py").read_text()
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=variables(tmp_path), capture_output=True, text=True
    )
    assert (ended.returncode, ended.stdout) == (0, "restored\n"), ended.stderr
