import pytest

from kvhal.hal import open_device
from kvhal_backends.sim import SimDevice


@pytest.fixture
def cpu():
    return open_device("cpu")


@pytest.fixture
def sim():
    return SimDevice()


@pytest.fixture(params=["cpu", "sim"])
def device(request):
    return request.getfixturevalue(request.param)
