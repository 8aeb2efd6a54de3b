from importlib.metadata import EntryPoint
from unittest.mock import Mock

import pytest
import torch

from kvhal.hal import HalError, UnavailableError, device_of, open_device, platforms, registry


@pytest.fixture
def installed(monkeypatch):
    def install(**targets):
        points = [EntryPoint(name, value, "kvhal.backends") for name, value in targets.items()]
        monkeypatch.setattr(registry, "entry_points", lambda group: points)
        registry.backends.cache_clear()

    yield install
    registry.backends.cache_clear()


def test_a_device_is_one_object():
    assert open_device("sim", 1) is open_device("sim", 1) is not open_device("sim", 0)


def test_detection_passes_over_simulated_and_unloadable_backends(installed):
    installed(
        gone="no_such_module:Device",
        odd="os:getcwd",
        sim="kvhal_backends.sim:SimDevice",
        cpu="kvhal_backends.cpu:CpuDevice",
    )
    assert (open_device().platform, platforms()) == ("cpu", ["sim", "cpu", "gone", "odd"])
    with pytest.raises(HalError, match="no_such_module:Device did not load: ModuleNotFoundError"):
        open_device("gone")
    with pytest.raises(HalError, match="not a subclass of Device"):
        open_device("odd")


def test_no_backend_at_all_names_the_remedy(installed):
    installed()
    with pytest.raises(UnavailableError, match="install kvhal with pip"):
        open_device()


def test_what_does_not_exist_is_refused_with_what_does():
    with pytest.raises(UnavailableError, match=r"no platform 'gpu'; use one of .*cpu"):
        open_device("gpu")
    for index in (-1, 16):
        with pytest.raises(UnavailableError, match=f"no sim:{index}; use an index from 0 to 15"):
            open_device("sim", index)
    with pytest.raises(UnavailableError, match="no backend handles tensors on meta"):
        device_of(torch.zeros(1, device="meta"))


def test_a_second_entry_point_is_another_name_and_not_another_platform(installed):
    installed(sim="kvhal_backends.sim:SimDevice", **{"sim-2": "kvhal_backends.sim:SimDevice"})
    assert open_device("sim-2", 1) is open_device("sim", 1)
    assert platforms() == ["sim"]


def test_ascend_a3_names_the_ascend_backend(monkeypatch):
    monkeypatch.setattr(registry.backends()["ascend"], "open", lambda index: f"ascend:{index}")
    assert open_device("ascend-a3", 1) == "ascend:1"


@pytest.fixture
def built_for(monkeypatch):
    registry._is_present.cache_clear()
    yield lambda platform: monkeypatch.setattr(registry, "preferred_platform", lambda: platform)
    registry._is_present.cache_clear()


def test_the_preference_beats_detection_and_a_name_beats_both(built_for):
    built_for("sim")
    assert (open_device(index=2), open_device("cpu").platform) == (open_device("sim", 2), "cpu")
    with pytest.raises(UnavailableError, match="no sim:16"):
        open_device(index=16)


def test_a_missing_preferred_device_is_logged_once_with_the_reason(installed, built_for, monkeypatch):
    installed(cpu="kvhal_backends.cpu:CpuDevice", musa="kvhal_backends.musa:MusaDevice")
    built_for("musa")
    monkeypatch.setattr(registry, "log", log := Mock())
    assert open_device() is open_device() is open_device("cpu")
    [(form, *parts)] = [call.args for call in log.warning.call_args_list]
    assert "Not using musa, which kvhal was built for: torch_musa is not installed" in form % tuple(parts)
