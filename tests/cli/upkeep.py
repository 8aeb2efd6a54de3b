"""Runs `kvhal status` and `kvhal clear` as a user would, and fills caches for them."""

import json
import os
import pty
import subprocess
import sys
import threading

import pytest

from kvhal.cli import main
from kvhal.hal import open_device
from kvhal.tiers.disk import DiskTier
from tests.engine.rig import Rig, tokens_of

PROMPT = tokens_of(1, 4)


@pytest.fixture
def kvhal(capsys):
    """Checks the exit code. Returns the JSON if that was asked for, else all that was printed."""

    def run(*words, code=0):
        capsys.readouterr()
        got = main(list(map(str, words)))
        out, err = capsys.readouterr()
        assert got == code, out + err
        return json.loads(out) if "--json" in words and code != 2 else out + err

    return run


@pytest.fixture
def hang(monkeypatch):
    """Makes a method of the disk tier block. Returns events: it was entered, and it may go on."""
    entered, over = threading.Event(), threading.Event()

    def hang(name):
        method = getattr(DiskTier, name)

        def blocked(*given):
            entered.set()
            over.wait()
            return method(*given)

        monkeypatch.setattr(DiskTier, name, blocked)
        return entered, over

    yield hang
    over.set()


def fill(*groups, prompt=PROMPT, **settings):
    with Rig(open_device("cpu"), *groups, **settings) as rig:
        assert rig.store(prompt).tokens == len(prompt)


def column(report, field):
    return {tier["name"]: tier[field] for tier in report["tiers"]}


def reasons(report):
    return [finding["reason"] for finding in report["findings"]]


def everything_in(folder):
    return {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in [folder, *folder.rglob("*")]}


def on_a_terminal(words, answer):
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs, "rb") as stdin:
        keyboard.write(answer.encode())
        command = [sys.executable, "-m", "kvhal", *map(os.fspath, words)]
        return subprocess.run(command, stdin=stdin, capture_output=True, text=True, timeout=120, check=False)
