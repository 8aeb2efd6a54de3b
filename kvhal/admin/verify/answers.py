"""Whether two greedy answers are the same, but for the rounding in which a hit may differ from a cold run."""

from collections.abc import Sequence
from typing import NamedTuple

# Limits in nats. bfloat16 spaces logits from 32 to 64 by 0.25, so one rounding can move a token that far.
NEAR_TIE = 0.3
MOST_DRIFT = 0.6


class Step(NamedTuple):
    token: str
    logprobs: dict[str, float]
    """The log-probabilities of the likeliest tokens, which include the chosen one."""


class Comparison(NamedTuple):
    """The comparison with the closest answer sorts first."""

    wrong: bool
    drift: float
    detail: str


def compare(reference: Sequence[Step], answer: Sequence[Step]) -> Comparison:
    if reference == answer:
        return Comparison(False, 0.0, f"{len(answer)} tokens and their log-probabilities are identical")
    drift = 0.0
    for place, (expected, got) in enumerate(zip(reference, answer, strict=False), start=1):
        # Each side's choice as both sides rate it. One that the other side does not list is no near tie.
        ratings = [
            (expected.logprobs.get(token), got.logprobs.get(token)) for token in {expected.token, got.token}
        ]
        pairs = [(before, after) for before, after in ratings if before is not None and after is not None]
        gap = max((max(side) - min(side) for side in zip(*pairs, strict=True)), default=0.0)
        if len(pairs) < len(ratings) or gap > NEAR_TIE:
            return Comparison(True, drift, f"token {place} is another one, and they were not nearly tied")
        drift = max(drift, *(abs(before - after) for before, after in pairs))
        if drift > MOST_DRIFT:
            return Comparison(True, drift, f"the log-probability of token {place} moved by {drift:.2g}")
        if expected.token != got.token:  # What follows continues another text.
            return Comparison(False, drift, f"the same up to a near tie at token {place}")
    if len(reference) != len(answer):
        return Comparison(True, drift, f"it has {len(answer)} tokens, not {len(reference)}")
    return Comparison(False, drift, f"the same {len(answer)} tokens, log-probabilities within {drift:.2g}")
