"""Starts pytest on a fake accelerator. The files named on_*.py hold the tests that run there."""

from pathlib import Path

from tests import fakes

HERE = Path(__file__).parent


def run_tests(environment, platform, *names):
    """`names` are files or tests under this folder. They share one process, as starting one takes seconds."""
    paths = [f"{HERE}/{name}" for name in names]
    environment = {**environment, "FAKE_PLATFORM": platform}
    summary = fakes.run(
        environment, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--timeout=90", *paths
    )
    print(summary)
    assert "skipped" not in summary.splitlines()[-1]
