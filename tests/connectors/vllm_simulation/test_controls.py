"""What a request may ask of the cache in its `kv_transfer_params`."""

import pytest

from tests.connectors.vllm_simulation.engine import CHUNK
from tests.tiny_models import random_prompt

PROMPT = random_prompt(0, 4 * CHUNK + 5)
HIT = {"memory": 4 * CHUNK}


@pytest.fixture
def serve(start_engine):
    """The tokens restored by tier, after vLLM has forgotten its own."""
    engine = start_engine()

    def serve(params=None, **options):
        engine.forget_device_cache()
        return engine.serve(PROMPT, params=params, **options)

    return serve


@pytest.mark.parametrize(
    "params", [{"kvhal": {"save": False}}, {"kvhal": {"save": "no"}}, {"lmcache.skip_save": True}]
)
def test_a_request_that_must_not_be_saved_still_hits(serve, params):
    assert [serve(params), serve(), serve(params)] == [{}, {}, HIT]


@pytest.mark.parametrize("params", [{"kvhal": {"save": True}}, {"lmcache.skip_save": False}, {"other": 1}])
def test_other_values_change_nothing(serve, params, caplog):
    assert [serve(params), serve()] == [{}, HIT]
    assert "kv_transfer_params" not in caplog.text


def test_only_requests_with_the_same_tags_and_salt_share_entries(serve):
    alice, bob = ({"lmcache.tag.user": name} for name in ("alice", "bob"))
    team = {**alice, "lmcache.tag.team": 7}
    kinds = [(alice, None), (bob, None), (None, None), (team, None), (alice, "salt"), (None, "salt")]
    assert [serve(params, salt=salt) for params, salt in kinds] == [{}] * 6
    assert [serve(params, salt=salt) for params, salt in kinds] == [HIT] * 6
    assert serve({"lmcache.tag.team": "7", **alice}) == HIT


@pytest.mark.parametrize(
    "params",
    [
        {"kvhal": "save"},
        {"lmcache.tag.user": "x" * 257},
        {"lmcache.tag.user": {"name": "alice"}},
        {f"lmcache.tag.{number}": "" for number in range(65)},
    ],
)
def test_a_request_whose_wish_is_unclear_is_served_without_the_cache(serve, params, caplog):
    assert [serve(params), serve(), serve(params), serve()] == [{}, {}, {}, HIT]
    assert caplog.text.count("bypasses the cache, as its kv_transfer_params is not valid") == 1


def test_keys_without_effect_are_logged_once_each_and_cannot_fill_the_log(serve, caplog):
    for batch in (0, 0, 1, 2):
        serve({"lmcache.skip_load\n": True, "kvhal": {f"key {batch} {number}": 0 for number in range(40)}})
    warnings = [record.getMessage() for record in caplog.records if "has no effect" in record.getMessage()]
    assert len(warnings) == len(set(warnings)) == 64
    assert warnings[0].startswith("lmcache.skip_load")
    assert "\n" not in "".join(warnings)
    assert serve() == HIT
