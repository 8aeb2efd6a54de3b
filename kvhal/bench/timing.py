"""How every benchmark times its rounds, and sums them up."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from msgspec import Struct


class Spread(Struct):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    @classmethod
    def of_gb_per_s(cls, size_bytes: int, seconds: Sequence[float]) -> "Spread":
        return cls.of([size_bytes / taken / 1e9 for taken in seconds])

    @classmethod
    def of_speedup(cls, baseline_seconds: Sequence[float], seconds: Sequence[float]) -> "Spread":
        """Each round is compared with the same round of the baseline."""
        return cls.of([baseline / taken for baseline, taken in zip(baseline_seconds, seconds, strict=True)])

    def __format__(self, form: str) -> str:
        between = " to " if self.low < 0 else "-"
        return f"{self.median:{form}} ({self.low:{form}}{between}{self.high:{form}})"


def time_interleaved(
    methods: Mapping[str, Callable[[], None]],
    rounds: int,
    fixture: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> dict[str, list[float]]:
    """Each method's seconds in each round, after a warm-up round. `fixture(name)` surrounds a call, untimed.

    Each round starts one method later, so that none is always first.
    """
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    names = list(methods)
    for _ in range(1 + rounds):
        for name in names:
            with fixture(name):
                started = time.perf_counter()
                methods[name]()
                seconds[name].append(time.perf_counter() - started)
        names.append(names.pop(0))
    return {name: times[1:] for name, times in seconds.items()}
