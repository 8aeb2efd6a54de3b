"""A chaos run on a product with planted defects, which shows that each check can fail."""

from tests.chaos.test_chaos import run
from tests.chaos.verdict import MOST_GROWTH


def test_every_check_finds_the_defect_planted_for_it(tmp_path):
    status, report = run(tmp_path, "--sabotaged")
    checks = {"wrong_bytes", "hits", "failed_requests", "hangs", "tracebacks", "waits", "recovery"}
    checks |= {"expectations", "leases", *MOST_GROWTH}
    assert (set(report["broken"]), status) == (checks, 1)
