"""The newest model families, which have no CPU kernels: each one's groups, scaled down, in random traffic."""

import pytest

from kvhal.connectors.vllm import versions
from kvhal.hal import DeviceError
from tests.connectors.vllm_simulation.rank import BLOCK, Layers
from tests.connectors.vllm_simulation.traffic import require_sound_traffic, start
from tests.tiny_models import random_prompt

STATE = Layers((8, 8), recurrent=True)
FAMILIES = {
    "deepseek_v41": (
        Layers((8, 4), row_tokens=(4, 4)),
        Layers((8, 8), window=32, replayed=True),
        Layers((16,), ring=4, block=8),
    ),
    "deepseek_v41 without replay": (
        Layers((8, 4), row_tokens=(4, 4)),
        Layers((8, 8), window=32),
        Layers((16,), ring=4, block=8),
    ),
    "glm5next": (Layers((8, 4), row_tokens=(1, 4)), Layers((8,), ring=4, block=4), STATE),
    "qwen4_exp": (Layers((8,), ring=4, block=4), Layers((8, 4), row_tokens=(1, 4)), STATE, STATE),
    "hy_v4_flash": (Layers((8, 8)), Layers((8,), row_tokens=(4,), block=32), Layers((16,), ring=4, block=8)),
    "step5": (Layers((8, 16), row_tokens=(1, 8)), Layers((8, 8), window=40), Layers((16,), ring=8)),
    "llama4": (Layers((8, 8)), Layers((8, 8), window=96, local=True)),
}
ODD_RING = (Layers((8, 8)), Layers((8,), ring=3, block=3))


@pytest.mark.parametrize(("seed", "family"), list(enumerate(FAMILIES)))
def test_no_request_reads_a_wrong_byte_or_hangs_and_nothing_leaks(start_engine, tmp_path, seed, family):
    engine = start(start_engine, tmp_path, seed, groups=FAMILIES[family])
    also_meets = ["failed_restores.device_error", *["steps after a replay"] * (family == "deepseek_v41")]
    require_sound_traffic(engine, tmp_path, seed, also_meets)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hit_is_as_long_as_vllms_own(start_engine, family):
    engine, prompt = start_engine(groups=FAMILIES[family]), random_prompt(1, 163)
    assert engine.serve(prompt) == {}
    own = engine.add(prompt)
    own_tokens = engine.scheduler.kv_cache_manager.get_computed_blocks(own)[1]
    engine.forget_device_cache()
    assert engine.serve(prompt) == {"memory": own_tokens} == {"memory": 160}


@pytest.mark.parametrize(("tokens", "records"), [(160, 5 + 2), (192, 6 + 0), (224, 7 + 1)])
def test_local_attention_loads_only_its_current_chunk(start_engine, tokens, records):
    engine, prompt = start_engine(groups=FAMILIES["llama4"], ranks=1), random_prompt(1, tokens + 1)
    engine.serve(prompt)
    engine.forget_device_cache()
    assert engine.serve(prompt) == {"memory": tokens}
    assert engine.counts["restored_bytes"] == records * 32 * 16


def test_a_hit_ends_where_no_token_waits_in_a_ring(start_engine):
    engine, prompt = start_engine(groups=ODD_RING), random_prompt(1, 163)
    engine.serve(prompt)
    engine.forget_device_cache()
    assert engine.serve(prompt) == {"memory": 3 * 3 * BLOCK}


def test_the_simulation_catches_a_hit_that_ends_elsewhere(start_engine, monkeypatch):
    monkeypatch.setattr(versions, "hit_unit_tokens", lambda *_: BLOCK)
    engine, prompt = start_engine(groups=ODD_RING), random_prompt(1, 163)
    engine.serve(prompt)
    engine.forget_device_cache()
    with pytest.raises(DeviceError, match="wrong bytes in the ring at token 160"):
        engine.serve(prompt)
