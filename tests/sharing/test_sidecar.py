import tempfile

import pytest

from tests.connectors.vllm.server import connector
from tests.connectors.vllm_models import models
from tests.connectors.vllm_models.engine import Engine, beside_plain_copy, new_prompt
from tests.sharing.pair import HIT, await_sharing, pair, require_cold_answer, require_hit, stored_by
from tests.sidecar.sidecar import SidecarProcess


@pytest.fixture
def sidecar():
    with tempfile.TemporaryDirectory() as short, SidecarProcess(short, "--memory-size", "32MiB") as process:
        yield process


@pytest.mark.parametrize("mode", ["worker", "server"])
def test_one_engine_hits_what_another_stored_and_both_outlive_the_sidecar(llama, tmp_path, sidecar, mode):
    with pair(tmp_path, llama, server=str(sidecar.socket), transfer_mode=mode) as (first, second):
        require_hit(second, *stored_by(first), "memory")
        assert [engine["shares_memory"] for engine in sidecar.status()["engines"]] == [mode == "server"] * 2
        sidecar.kill()
        require_cold_answer(second, first)
        sidecar.start()
        await_sharing(first, second, "memory")
        await_sharing(second, first, "memory")
        require_hit(first, *stored_by(second), "memory")


def test_ranks_with_the_same_kv_keep_one_copy(tmp_path, sidecar):
    transfer = beside_plain_copy(connector(server=str(sidecar.socket)), kv_load_failure_policy="recompute")
    arguments = {"architectures": ["DeepseekV2ForCausalLM"], "tensor_parallel_size": 2}
    with Engine(tmp_path, models.mla(tmp_path / "model"), transfer, **arguments) as engine:
        prompt = new_prompt(HIT + 9)
        cold = engine.run(prompt, copy={"save": HIT})
        own = engine.run(prompt, copy={"load": HIT})
        engine.wipe_device()
        run = engine.run(prompt)
        assert (own.restored, run.restored) == ({}, {"memory": HIT})
        assert {rank for rank, *_ in run.kv} == {0, 1}
        assert (run.kv, run.answer) == (cold.kv, own.answer)
        one_copy = HIT * 2 * 576 * 2
        assert one_copy <= sidecar.figure("pool_used_bytes") < 1.1 * one_copy
