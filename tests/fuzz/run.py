"""Fuzz one target with atheris, which no lane installs. Options after the target go to libFuzzer.

python -m tests.fuzz.run records|requests|replies [CORPUS] -max_total_time=600 -rss_limit_mb=1024
"""

import contextlib
import importlib
import logging
import os
import sys
import tempfile
from pathlib import Path

import atheris
import torch

_SPARE_DESCRIPTORS = 16


def main(name, *options):
    with atheris.instrument_imports(include=["kvhal"]):
        for module in ("kvhal.engine.cache", "kvhal.cli.serve", "kvhal.cli.target"):
            importlib.import_module(module)
    from tests.fuzz.conversations import Mutator

    logging.disable()
    torch.set_num_threads(1)
    stack = contextlib.ExitStack()  # libFuzzer ends the process itself.
    target = getattr(importlib.import_module(f"tests.fuzz.{name}"), name.title())(stack)
    seeds, folder = target.seeds(), Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for number, seed in enumerate(seeds):
        (folder / str(number)).write_bytes(seed)
    most_descriptors = len(os.listdir("/proc/self/fd")) + _SPARE_DESCRIPTORS

    def run(data):
        target.run(data)
        assert len(os.listdir("/proc/self/fd")) <= most_descriptors

    mutator = {} if name == "records" else {"custom_mutator": Mutator(seeds)}
    limits = [f"-max_len={129 if name == 'records' else 8192}", "-timeout=90", "-print_final_stats=1"]
    atheris.Setup([name, *limits, *options, str(folder)], run, **mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
