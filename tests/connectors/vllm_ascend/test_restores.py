"""Real vLLM-Ascend restores each family block for block, and recovers from a corrupt record."""

import pkgutil
from importlib import metadata

import pytest

from tests.connectors.vllm_ascend import models
from tests.connectors.vllm_models.engine import Engine, EngineError, new_prompt
from tests.connectors.vllm_models.records import records_of

STABLE = metadata.version("vllm").startswith("0.23")
NZ = {"additional_config": {"enable_kv_nz": True}}
INT8 = (
    {"additional_config": {"enable_sparse_sfa_c8": True, "enable_sparse_li_c8": True}}
    if STABLE
    else {"kv_cache_dtype": "int8"}
)
SET_UPS = {
    "Qwen3": (models.QWEN3, {}),
    "DeepSeek-V3": (models.DEEPSEEK_V3, {}),
    "DeepSeek-V3 NZ": (models.DEEPSEEK_V3, NZ),
    "DeepSeek-V3.2": (models.DEEPSEEK_V32, {}),
    "DeepSeek-V3.2 int8": (models.DEEPSEEK_V32, INT8),
    "Gemma 3": (models.GEMMA3, {}),
    **({} if STABLE else {"Qwen3-Next": (models.QWEN3_NEXT, {})}),
}


def build(*positional, **named):
    """It runs in the engine's process, which alone imports vLLM-Ascend."""
    return pkgutil.resolve_name(f"{__package__}.engine:Stepper")(*positional, **named)


def start(folder, fields, **arguments):
    settings = {"memory_size": "64MiB", "disk_path": str(folder / "disk")}
    model = models.save(folder / "model", fields)
    return Engine(folder, model, settings, kind=build, architectures=fields["architectures"], **arguments)


def restored(engine, prompt):
    engine.wipe_device()
    tokens, counts = engine.run(prompt)
    tiers = {
        name.split(".")[1]: count for name, count in counts.items() if name.startswith("restored_tokens.")
    }
    assert tokens == sum(tiers.values())
    return tiers, counts


@pytest.mark.parametrize("name", SET_UPS)
def test_a_hit_restores_every_block_and_a_corrupt_record_is_recomputed(tmp_path, name):
    fields, arguments = SET_UPS[name]
    with start(tmp_path, fields, **arguments) as engine:
        found, prompt = engine.describe(), new_prompt(788)
        assert found["platform"] == "npu"
        assert ("torch.int8" in found["dtypes"]) == ("int8" in name)
        assert (found["groups"] > 1) == (name in ("Gemma 3", "Qwen3-Next"))
        # vLLM-Ascend rejects that policy for recurrent layers. vLLM 0.23 applies it only to one group.
        assert (found["policy"] == "recompute") == (
            name != "Qwen3-Next" and not (STABLE and name == "Gemma 3")
        )
        assert restored(engine, prompt)[0] == {}
        assert restored(engine, prompt)[0] == {"memory": 768}
        engine.wipe_memory()
        assert restored(engine, prompt)[0] == {"disk": 768}

        engine.wipe_memory()
        records_of(tmp_path / "disk", prompt, found["chunk_tokens"])[-1].flip_a_bit()
        tiers, counts = restored(engine, prompt)
        assert (tiers, counts["failed_restores.corrupt"]) == (
            {"disk": 512} if found["groups"] == 1 else {},
            1,
        )
        assert restored(engine, prompt)[0] == {"memory": 768}

        engine.skip_copies()
        with pytest.raises(EngineError, match="wrong bytes"):
            restored(engine, prompt)


if STABLE:

    def test_recurrent_layers_are_refused(tmp_path):
        refusal = pytest.raises(
            EngineError, match="does not tell a connector where a model's recurrent state is"
        )
        with refusal, start(tmp_path, models.QWEN3_NEXT, enable_prefix_caching=True):
            pass
