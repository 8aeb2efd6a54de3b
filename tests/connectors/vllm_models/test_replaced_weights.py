"""Files identify the weights only if vLLM cannot have loaded others under the same name."""

import copy
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm.v1.worker.cpu_worker import CPUWorker

from kvhal.config import load_settings
from kvhal.connectors.vllm import identity
from kvhal.connectors.vllm.identity import loaded_weights
from tests.connectors.vllm.server import connector
from tests.connectors.vllm_models import models
from tests.connectors.vllm_models.engine import HERE, Engine, engine_config, new_prompt

pytestmark = pytest.mark.main

WEIGHTS = "model.safetensors"
OLD, NEW = "a" * 40, "b" * 40
TICK_S = 0.02  # A file's times come from a coarse clock.


class SwappingWorker(CPUWorker):
    def load_model(self, *positional, **named):
        super().load_model(*positional, **named)
        folder = Path(self.model_config.model)
        (folder.parent / "new" / WEIGHTS).rename(folder / WEIGHTS)


def test_weights_replaced_after_vllm_loaded_them_leave_nothing_for_the_new_ones(llama, tmp_path):
    model, prompt = str(shutil.copytree(llama, tmp_path / "model")), new_prompt(521)
    models.llama(tmp_path / "new", seed=1)
    transfer = connector(memory_size="16MiB", disk_path=str(tmp_path / "kv"))
    swapping = f"{HERE}.test_replaced_weights.SwappingWorker"
    with Engine(tmp_path, model, transfer, worker_cls=swapping) as engine:
        old = engine.run(prompt)
        engine.wipe_device()
        assert engine.run(prompt).restored == {"memory": 512}
        assert engine.flush()
        assert engine.log().count("changed while the engine started") == 1
    assert list(tmp_path.glob("kv/*/*/*.kv"))
    with Engine(tmp_path, model, transfer) as engine:
        new = engine.run(prompt)
        assert "private" not in engine.log()
    assert new.cached_tokens == 0
    assert new.answer != old.answer


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return Path(models.llama(tmp_path_factory.mktemp("other"), seed=1))


@pytest.fixture(scope="module")
def start(llama):
    """Configures an engine as of now. Gives a function that identifies its weights."""
    base = engine_config(llama)
    assert 0 < time.time_ns() - int(base.instance_id) < 600e9, "vLLM no longer names an instance by the time"

    def start(name, *, as_draft=False, revision=None, download_dir=None, **settings):
        config = copy.deepcopy(base)
        model = copy.copy(config.model_config) if as_draft else config.model_config
        model.model, model.revision, config.load_config.download_dir = str(name), revision, download_dir
        config.speculative_config = SimpleNamespace(draft_model_config=model) if as_draft else None
        config.instance_id = f"{time.time_ns()}_dp1"
        time.sleep(TICK_S)
        return lambda: loaded_weights(config, load_settings(settings))

    return start


def link(path, target):
    """As `ln -sfn` does."""
    (draft := path.with_name("draft link")).symlink_to(target)
    draft.rename(path)


def swap(one, other):
    one.rename(aside := one.with_name("aside"))
    other.rename(one)
    aside.rename(other)


@pytest.fixture
def volume(llama, other, tmp_path):
    """`current/model` is the model. As in a Kubernetes volume, its weights lie behind two more links."""
    for release, first, second in (("v1", llama, other), ("v2", other, llama)):
        for name, source in (("model", first), ("spare", second)):
            folder = tmp_path / release / name
            for version, weights in (("..1", source), ("..2", other)):
                shutil.copytree(weights, folder / version)
            link(folder / "..data", "..1")
            link(folder / WEIGHTS, f"..data/{WEIGHTS}")
            for file in ("preprocessor_config.json", f"{WEIGHTS}.index.json", "pytorch_model.bin"):
                (folder / file).write_text("{}")
    link(tmp_path / "current", "v1")
    return tmp_path


CHANGES = {
    "rewritten with its times kept": lambda at: shutil.copy2(at / "..2" / WEIGHTS, at / WEIGHTS),
    "half written": lambda at: os.truncate(at / WEIGHTS, 100),
    "renamed over": lambda at: (at / "..2" / WEIGHTS).rename(at / "..1" / WEIGHTS),
    "file added": lambda at: shutil.copy2(at / "..2" / WEIGHTS, at / "more.safetensors"),
    "file removed": lambda at: (at / WEIGHTS).unlink(),
    "processor rewritten": lambda at: (at / "preprocessor_config.json").write_text("[]"),
    "index rewritten": lambda at: (at / f"{WEIGHTS}.index.json").write_text("[]"),
    "inner link repointed": lambda at: link(at / "..data", "..2"),
    "outer link repointed": lambda at: link(at.parent, "v2"),
    "outer link repointed and back": lambda at: [link(at.parent, release) for release in ("v2", "v1")],
    "folder renamed over": lambda at: swap(at, at.with_name("spare")),
    "folder above renamed over": lambda at: swap(at.parents[1] / "v1", at.parents[1] / "v2"),
    "folder gone": lambda at: at.rename(at.with_name("gone")),
}


@pytest.mark.parametrize("as_draft", [False, True], ids=["model", "draft"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_during_the_start_makes_entries_private(start, volume, change, as_draft):
    identify = start(volume / "current/model", as_draft=as_draft, namespace="not a substitute")
    assert [bool(weights) for weights in identify()] == [True] * (1 + as_draft)
    CHANGES[change](volume / "current/model")
    assert identify() == []


def test_a_change_after_the_weights_were_sampled_is_seen_too(start, volume, monkeypatch):
    identify, sample = start(volume / "current/model"), identity.fingerprint
    monkeypatch.setattr(identity, "fingerprint", lambda path: [sample(path), link(path.parent, "v2")][0])
    assert identify() == []


def test_changes_beside_the_model_keep_its_identity(start, volume):
    identify = start(volume / "current/model")
    expected = identify()
    for folder in (volume.parent, volume, volume / "v1"):
        (folder / "a log").touch()
    shutil.rmtree(volume / "v2")
    assert identify() == expected != []


@pytest.fixture
def download(tmp_path):
    """Fills a Hugging Face cache in the order that its library does."""

    def download(source, commit):
        repository = tmp_path / "models--some--model"
        for folder in ("blobs", "refs", f"snapshots/{commit}"):
            (repository / folder).mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(commit)
        shutil.copy(Path(source) / WEIGHTS, repository / "blobs" / commit)
        (file := repository / "snapshots" / commit / WEIGHTS).symlink_to(f"../../blobs/{commit}")
        return file

    return download


class Pinned(str):
    """A branch that vLLM has resolved to a commit."""

    resolved = NEW


@pytest.mark.parametrize("revision", [None, NEW, Pinned("main")], ids=["branch", "commit", "pinned"])
def test_a_model_that_vllm_downloads_is_shared(start, download, llama, other, tmp_path, revision):
    if revision:
        download(other, OLD)
    identify = start("some/model", revision=revision, download_dir=str(tmp_path))
    file = download(llama, NEW)
    assert identify() == start(llama)() != []
    shutil.copy(other / WEIGHTS, file)
    assert identify() == []


def test_a_branch_that_moves_during_the_start(start, download, llama, other, tmp_path):
    download(other, OLD)
    download(llama, NEW)
    loose, pinned = (
        start("some/model", revision=revision, download_dir=str(tmp_path))
        for revision in (None, Pinned("main"))
    )
    assert loose() == pinned() == start(llama)() != []
    download(other, "c" * 40)
    assert loose() == []
    assert pinned() == start(llama)()
