"""One line of the table that ci/bench prints. Import it as `benchmarks.row`."""

from msgspec import Struct

from kvhal.bench.timing import Spread

NO_TARGET = "none"


class Row(Struct, kw_only=True):
    measure: str
    unit: str = ""
    figures: dict[str, Spread] = {}
    """By contender or limit, over the rounds. Ours start with "kvhal"."""
    result: str
    """What is held against the target, such as "0.12 of LMCache's"; or why nothing was measured."""
    target: str
    met: bool | None
    """Worked out from the figures. None if this machine cannot measure the row, or it has no target."""


class UnprovenError(Exception):
    """A hit did not happen as claimed, or its bytes or output were wrong. The row gets no figure."""
