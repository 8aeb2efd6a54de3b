"""Starts pytest under Triton's interpreter, which has to be chosen before the kernel is defined."""

import os
from pathlib import Path

from tests import fakes

HERE = Path(__file__).parent


def run_interpreted(name, *options, environment=os.environ):
    arguments = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / name, *options)
    summary = fakes.run({**environment, "TRITON_INTERPRET": "1"}, *arguments)
    print(summary)
    assert "skipped" not in summary.splitlines()[-1]
