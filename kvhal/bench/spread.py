"""How every benchmark sums up its rounds."""

import statistics
from collections.abc import Sequence

from msgspec import Struct


class Spread(Struct):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    def __format__(self, form: str) -> str:
        between = " to " if self.low < 0 else "-"
        return f"{self.median:{form}} ({self.low:{form}}{between}{self.high:{form}})"
