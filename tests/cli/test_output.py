import os
import subprocess
import sys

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
