import pytest

from kvhal.tiers.contract import check_tier
from kvhal.tiers.disk import DiskTier
from kvhal.tiers.striped import StripedTier

SIZE_BYTES = 64 << 20


@pytest.mark.parametrize("direct", [False, True], ids=["buffered", "direct"])
def test_one_folder(tmp_path, direct):
    check_tier(lambda: DiskTier(tmp_path, SIZE_BYTES, direct))


def test_striped_folders(tmp_path):
    check_tier(lambda: StripedTier([DiskTier(tmp_path / name, SIZE_BYTES) for name in "abc"]))
