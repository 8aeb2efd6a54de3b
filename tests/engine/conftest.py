import contextlib

import pytest
import torch

from kvhal.hal import open_device
from kvhal.tiers import health
from kvhal_backends.sim import SimDevice
from tests.engine.rig import Rig


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than these copies take."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def cpu():
    return open_device("cpu")


@pytest.fixture(params=range(3), ids="sim{}".format)
def sim(request):
    return SimDevice(seed=request.param)


@pytest.fixture(params=["sim0", "sim1", "cpu-native", "cpu-torch"])
def device(request, monkeypatch):
    if request.param.startswith("sim"):
        return SimDevice(seed=int(request.param[3:]))
    monkeypatch.setenv("KVHAL_TRANSFER", request.param[4:])
    return open_device("cpu")


@pytest.fixture
def open_rig():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **settings: stack.enter_context(Rig(*arguments, **settings))


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(health, "RETRY_S", 0.05)
