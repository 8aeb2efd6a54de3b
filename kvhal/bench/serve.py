"""Times a running vLLM server's first token: cold, from vLLM's own prefix cache, and restored by kvhal.

Each round is one run of `kvhal verify`, so a hit gets a figure only once it is proven.
"""

import dataclasses
from collections.abc import Sequence

from msgspec import Struct

from kvhal.admin.verify import verifier
from kvhal.admin.verify.verdicts import Outcome
from kvhal.bench.timing import Spread
from kvhal.errors import SetupError


class Result(Struct):
    prompt_tokens: int
    restored_tokens: int
    tiers: list[str]
    cold_ms: Spread
    hit_ms: Spread
    own_hit_ms: Spread | None
    """None if vLLM's own prefix cache is off."""
    above_own_hit_ms: Spread | None
    """`hit_ms` less `own_hit_ms`, paired by round."""


class Report(Struct):
    model: str
    rounds: int
    results: list[Result] = []
    failures: list[str] = []
    """A length with a round that proved no hit, or gave a wrong answer, has no result."""


def measure_server(template: verifier.Verifier, prefixes: Sequence[int], rounds: int) -> Report:
    """Each round runs a copy of `template`. With no `prefixes`, the prompt has its default length."""
    # Checked first, so that the shorter prompts are not measured in vain.
    if max(prefixes, default=0) > (room := template.longest_tokens - 32):
        raise SetupError(f"the model has room for a prefix of {max(room, 0)} tokens; lower --tokens")
    report = Report(template.writer.model, rounds)
    lengths: list[int | None] = [prefix + verifier.TAIL_TOKENS for prefix in dict.fromkeys(prefixes)]
    for tokens in lengths or [None]:
        runs = [dataclasses.replace(template, tokens=tokens) for _ in range(1 + rounds)]
        for run in runs:
            if failure := _why_unproven(run.run()):
                report.failures.append(failure)
                break
        else:
            report.results.append(_summarize(runs[1:]))  # The first round only warms up.
    return report


def _summarize(runs: list[verifier.Verifier]) -> Result:
    reports = [run.report for run in runs]
    hits = [1e3 * (report.hit_seconds or 0) for report in reports]
    own = [1e3 * run.own_hit.first_token_s for run in runs if run.own_hit]
    paired = len(own) == len(hits)
    return Result(
        prompt_tokens=reports[0].prompt_tokens,
        restored_tokens=min(sum((report.restored_tokens or {}).values()) for report in reports),
        tiers=sorted({tier for report in reports for tier in report.restored_tokens or ()}),
        cold_ms=Spread.of([1e3 * (report.cold_seconds or 0) for report in reports]),
        hit_ms=Spread.of(hits),
        own_hit_ms=Spread.of(own) if paired else None,
        above_own_hit_ms=Spread.of([a - b for a, b in zip(hits, own, strict=True)]) if paired else None,
    )


def _why_unproven(report: verifier.Report) -> str | None:
    checks = report.checks
    faults = [check.detail for check in checks.values() if check.outcome is Outcome.FAILED]
    faults += ["other requests ran meanwhile; measure an idle server"] if report.busy else []
    faults += [
        checks[name].detail for name in ("hit", "answer") if checks[name].outcome is not Outcome.PASSED
    ]
    faults += [] if report.restored_tokens else ["kvhal's figures on /metrics do not show the hit"]
    length = f" of {report.prompt_tokens} tokens" if report.prompt_tokens else ""
    return f"no proven hit for a prompt{length}: {faults[0]}" if faults else None
