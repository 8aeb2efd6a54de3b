import pytest

from kvhal.tiers import registry
from tests.engine.conftest import cpu, one_torch_thread, open_rig, quick_retries  # noqa: F401
from tests.store.remote import Remote


@pytest.fixture
def remote(monkeypatch, open_rig):  # noqa: F811
    """What `remote_url=remote.url` opens. It answers again before the rigs are closed."""
    store = Remote()
    monkeypatch.setattr(registry, "open_remote", lambda *_: store.client())
    yield store
    store.resume()
