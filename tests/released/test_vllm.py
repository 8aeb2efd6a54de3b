import pytest

from tests.released import vllm_keys, vllm_surface
from tests.released.snapshots import assert_kept


@pytest.mark.parametrize("case", vllm_keys.CASES)
def test_the_connector_computes_the_released_keys(case, tmp_path):
    assert_kept("vllm_keys", vllm_keys.case_facts(case, tmp_path), f"{case}: ")


def test_names_metrics_and_json_are_kept(tmp_path):
    assert_kept("vllm_surface", vllm_surface.facts(tmp_path))
