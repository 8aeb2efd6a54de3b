import shutil

import pytest

from tests.released import disk, stored
from tests.released.shapes import run_json
from tests.released.snapshots import RELEASES, keys_in


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param / "disk", tmp_path / "disk")


@pytest.mark.parametrize("layout", disk.LAYOUTS)
@pytest.mark.parametrize("direct", [False, True])
def test_what_a_release_stored_hits(folder, layout, direct):
    paths = [folder / name for name in disk.LAYOUTS[layout]]
    stored.assert_restores("disk", disk_path=paths, disk_direct=direct)


def test_status_reads_a_releases_records(folder):
    report = run_json("status", "--disk-path", folder / "one", "--check")
    (tier,) = report["tiers"]
    assert (tier["records"], tier["damaged_records"]) == (len(keys_in(folder / "one")), 0)
    assert {"disk": 2} in [row["records"] for row in report["namespaces"] if row["model"] == "tiny"]
