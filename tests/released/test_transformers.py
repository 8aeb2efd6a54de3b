import pytest

from tests.released import manual, transformers_surface
from tests.released.models import save_model
from tests.released.snapshots import RELEASES, assert_kept


def test_the_connector_computes_the_released_keys(tmp_path):
    assert_kept("transformers_surface", transformers_surface.key_facts(tmp_path), "keys")


def test_the_demo_keeps_its_json(tmp_path):
    assert_kept("transformers_surface", transformers_surface.demo_facts(tmp_path), "kvhal demo")


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_manuals_example_runs(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("HuggingFaceTB/SmolLM2-135M-Instruct")  # A folder of that name saves the download.
    assert manual.run(release, "transformers")["cache"].last_restore.tokens == 256
