import json

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvhal.bench import sparse_quality
from kvhal.cli import main
from tests.tiny_models import tiny_llama

SMALL = ["--tokens", "640", "--speed-tokens", "1000", "--speed-budget-tokens", "256", "--rounds", "1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, letters = tmp_path_factory.mktemp("model"), sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    tiny_llama(num_hidden_layers=3).save_pretrained(folder)
    return ["bench", "sparse", "--model", str(folder)]


def test_it_reports_every_method_and_both_speeds(model, capsys):
    assert main([*model, *SMALL, "--compare", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    agreement = {row["method"]: row["agreement"] for row in report["quality"]}
    assert (len(agreement), report["budget_tokens"]) == (9, 160)
    assert agreement["dense"] == 1 > agreement["oracle"] > agreement["first and recent blocks"]
    assert agreement["kvhal"] > agreement["first and recent blocks"]
    assert set(report["speed"]["attention_ms"]) == set(report["speed"]["tokens_per_s"]) == {"dense", "kvhal"}


def test_the_tables(model, capsys):
    assert main([*model, *SMALL]) == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("After 640 tokens", "times as fast", "The codes take 3.6%"))


def test_its_dense_pass_is_the_models_own():
    model, tokens = tiny_llama(), torch.randint(1024, (200,), generator=torch.Generator().manual_seed(0))
    expected = model(tokens[None]).logits[0, 150:]
    runner = sparse_quality.ModelRunner(model)
    logits = runner.continue_from(
        runner.prefill(tokens[:150]), tokens[150:], sparse_quality.Method(None), None
    )
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--budget-tokens", "7000"], "--tokens is 6016, which a budget of 7008 covers"),
        (["--tokens", "100000"], "the text has room for a context of"),
        (["--model", "/no/such/folder"], "cannot load --model /no/such/folder"),
    ],
)
def test_what_cannot_be_measured_is_refused(model, capsys, words, message):
    assert main([*model, *words]) == 2
    assert message in capsys.readouterr().err
