"""Engines in processes of their own, which restore at the same moment."""

import contextlib
import multiprocessing
import time
from collections import Counter
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.data_path_engine import Engine, Size, require_tier
from benchmarks.row import UnprovenError


class EngineProcesses(contextlib.ExitStack):
    """`count` engines that divide `size` between them. Each stores a prompt of its own at the start."""

    def __init__(self, count: int, size: Size, settings: Mapping[str, object]) -> None:
        super().__init__()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])  # So that torch is imported once.
        share = Size(size.records // count, size.record_bytes)
        self._pipes: list[Connection] = []
        for number in range(count):
            ours, theirs = context.Pipe()
            arguments = (theirs, share, f"engine {number} of {count}", dict(settings))
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.callback(process.join)
            self.callback(process.kill)
            self._pipes.append(ours)
        for pipe in self._pipes:
            _call([pipe], "store")
            _call([pipe], "flush")

    def proven_restore(self, tier: str) -> float:
        """Returns the seconds from the order to the last engine's result."""
        _call(self._pipes, "erase_target")
        started = time.perf_counter()
        served = _call(self._pipes, "restore")
        seconds = time.perf_counter() - started
        require_tier(tier, sum(map(Counter, served), Counter()))
        _call(self._pipes, "compare")
        return seconds


def _call(pipes: list[Connection], method: str) -> list[Any]:
    try:
        for pipe in pipes:
            pipe.send(method)
        return [pipe.recv() for pipe in pipes]
    except (EOFError, OSError):
        raise UnprovenError(f"an engine's process ended in `{method}`; it printed the cause") from None


def _serve(pipe: Connection, size: Size, model: str, settings: Mapping[str, object]) -> None:
    torch.set_num_threads(1)
    torch.seed()
    with Engine(size, model, settings) as engine, contextlib.suppress(EOFError):
        while True:
            pipe.send(getattr(engine, pipe.recv())())
