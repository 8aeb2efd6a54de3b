import os
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "kvhal", "config", "--json"]


def test_a_reader_that_has_gone_is_no_news():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        ended = subprocess.run(COMMAND, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr) == (2, "")


def test_a_full_disk_is_one_line():
    with open("/dev/full", "w") as full:
        ended = subprocess.run(COMMAND, stdout=full, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 2
    assert (
        ended.stderr
        == "kvhal config: [Errno 28] No space left on device; free some room, or write elsewhere\n"
    )


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "utf-8"])
def test_what_the_terminal_cannot_show_is_escaped(tmp_path, encoding):
    """The last character stands for a byte of a file's name that is not UTF-8."""
    folder = tmp_path / "\u6a21\u578b\udcff"
    environment = {**os.environ, "PYTHONIOENCODING": encoding, "KVHAL_DISK_PATH": str(folder)}
    (folder / "kvhal-v1").mkdir(parents=True)
    for command in ("config", "status"):
        ended = subprocess.run([*COMMAND[:3], command], capture_output=True, env=environment)
        assert (ended.returncode, ended.stderr) == (0, b"")
        assert folder.name[:2].encode(encoding, "backslashreplace") in ended.stdout
