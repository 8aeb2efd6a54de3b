"""Run in a private mount namespace, with an empty folder as the argument."""

import subprocess
import sys
from pathlib import Path

from kvhal.hal import open_device
from tests.engine.rig import Rig, eventually, tokens_of

CPU = open_device("cpu")
FIRST = tokens_of(0, 4)


def mount(options, folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)


def serves_without_saving(rig, prompt):
    assert rig.restore(FIRST).tokens_by_tier == {"disk": len(FIRST)}
    assert rig.store(prompt).tokens == len(prompt)
    rig.assert_idle()
    assert (rig.count("written_records.disk"), rig.count("unwritten_records.disk")) == (0, 4)
    assert rig.restore(prompt).tokens_by_tier == {"memory": len(prompt)}


def saves_again(rig, prompt):
    eventually(lambda: rig.store(prompt) and rig.cache.flush() and rig.count("written_records.disk") == 4)
    assert rig.count("tier_healthy.disk") == 1


def main(folder):
    mount("size=8m", folder)
    with Rig(CPU, disk_path=folder) as rig:
        rig.store(FIRST)

    with open(folder / "ballast", "wb", buffering=0) as ballast:
        assert ballast.write(bytes(9 << 20)) < 8 << 20
    with Rig(CPU, disk_path=folder / "empty", disk_size="1GiB") as rig:  # It has nothing to evict.
        assert rig.store(FIRST).tokens == len(FIRST)
        rig.assert_idle()
        assert (rig.count("written_records.disk"), rig.count("unwritten_records.disk")) == (0, 4)
    with Rig(CPU, disk_path=folder) as rig:
        serves_without_saving(rig, tokens_of(1, 4))
        assert list(folder.glob("*/*/*.draft")) == []
        (folder / "ballast").unlink()
        saves_again(rig, tokens_of(1, 4))

    mount("remount,ro", folder)
    with Rig(CPU, disk_path=folder / "new") as rig:
        assert rig.store(FIRST).tokens == rig.restore(FIRST).tokens == len(FIRST)
    with Rig(CPU, disk_path=folder) as rig:
        serves_without_saving(rig, tokens_of(3, 4))
        assert rig.count("tier_healthy.disk") == 0
        mount("remount,rw", folder)
        saves_again(rig, tokens_of(3, 4))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
