import json
import subprocess
import sys
from pathlib import Path

from tests.stores.servers import Valkey


def test_a_prompt_seven_times_the_pool_streams_from_valkey_in_bounded_memory(enter):
    """In a process of its own, whose peak is its own. It and the server take about 4.5 GB together."""
    command = [sys.executable, "-m", "tests.stores.long_prompt", enter(Valkey()).url]
    figures = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    print(figures)
    assert figures["size_bytes"] >= 1.75e9
    assert (figures["tokens_by_tier"], figures["right"]) == ({"valkey": 32_000}, True)
    assert 200 < figures["peak_mib"] - figures["idle_mib"] <= 256 + 256
