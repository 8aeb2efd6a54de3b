import json

import pytest

from kvhal.cli import main
from kvhal.config import load_settings
from kvhal.config.settings import resolve
from kvhal.config.sparse import Sparse
from kvhal.errors import SetupError

SECTION = {"ucm_sparse_config": {"GSAOnDevice": {}}}
BOTH = {"ENABLE_SPARSE": "true", "VLLM_HASH_ATTENTION": "1"}


@pytest.mark.parametrize(
    ("arguments", "variables", "budget"),
    [
        ({}, {}, None),
        ({"sparse": {"budget_tokens": 2048}}, {}, 2048),
        ({}, {"KVHAL_SPARSE": '{"budget_tokens": "512"}'}, 512),
        *(({"sparse": on}, {}, 4096) for on in (True, "on", 1)),
        *(({"sparse": off}, BOTH, None) for off in (False, "off", "none", None, {}, 0)),
        ({}, BOTH, 4096),
        ({}, {"ENABLE_SPARSE": "1"}, None),
        ({}, {"VLLM_HASH_ATTENTION": "1"}, None),
        ({}, BOTH | {"ENABLE_SPARSE": "FALSE"}, None),
        ({}, BOTH | {"VLLM_HASH_ATTENTION": "0"}, None),
        (SECTION, {}, 4096),
        (SECTION, {"ENABLE_SPARSE": "FALSE"}, None),
        (SECTION | {"sparse": False}, {}, None),
        ({"ucm_sparse_config": {"GSAOnDevice": None}}, {}, 4096),
        ({"ucm_sparse_config": {"GSAOnDevice": {"vllm_hash_attention_topk": 1024}}}, BOTH, 1024),
    ],
)
def test_what_turns_it_on(monkeypatch, arguments, variables, budget):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert load_settings(arguments).sparse == (budget and Sparse(budget))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (2048, 'true, false or a map such as {"budget_tokens": 4096}'),
        ({"budget": 2048}, "no key budget; its one key is budget_tokens"),
        *(({"budget_tokens": bad}, "from 128 to") for bad in (127, 0.25, "2k", None, [1], 1 << 30)),
        ([2048], "must be a map"),
    ],
)
def test_a_bad_value_is_refused(value, message):
    with pytest.raises(SetupError, match=f"sparse in the arguments is .*{message}"):
        load_settings({"sparse": value})


def test_the_rest_of_ucms_section_is_noted():
    (note,) = resolve({"ucm_sparse_config": {"GSAOnDevice": {"hash_bits": 128}}}, "here").notes
    assert "GSAOnDevice.hash_bits" in note


def test_the_config_command_gives_it_back(use_file, capsys):
    given = ["config", "--extra-config", '{"sparse": {"budget_tokens": 640}}']
    assert main([*given, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["settings"]["sparse"]["value"] == {"budget_tokens": 640}
    assert main([*given, "--yaml"]) == 0
    use_file(capsys.readouterr().out)
    assert load_settings().sparse == Sparse(640)
