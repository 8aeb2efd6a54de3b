"""A release's disk tier: in one folder, and striped over two."""

import shutil

from tests.released import stored

LAYOUTS = {"single": ["one"], "striped": ["first", "second"]}


def write(release):
    shutil.rmtree(release / "disk", ignore_errors=True)
    for names in LAYOUTS.values():
        stored.store(disk_path=[release / "disk" / name for name in names])
