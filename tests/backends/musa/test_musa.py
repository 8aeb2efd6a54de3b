import pytest

from kvhal.hal import UnavailableError, open_device
from tests import fakes
from tests.backends.launch import run_tests


def test_on_the_fake_device():
    shared = ("on_any_conformance.py", "on_any_device.py", "on_any_ipc.py", "on_python_device.py")
    environment = {**fakes.musa(), "LMCACHE_MUSA_NATIVE_KV_TRANSFER": "1"}
    run_tests(
        environment,
        "musa",
        *shared,
        "on_any_kernels.py",
        "on_any_engine.py",
        "on_any_measurement.py",
        "musa/on_musa.py",
        "musa/on_aiter.py",
    )


def test_on_an_older_release():
    without = ("musaDeviceGetPCIBusId", "musaHostGetDevicePointer", "musaMemcpyBatchAsync")
    environment = fakes.musa(without=without, without_ipc=1)
    run_tests(environment, "musa", "musa/on_old_musa.py")


def test_a_missing_plug_in_is_named():
    with pytest.raises(UnavailableError, match="torch_musa is not installed; get the MUSA SDK"):
        open_device("musa")


@pytest.mark.parametrize("source", ["raise OSError('libmudnn is missing')", "import libmudnn"])
def test_a_plug_in_that_does_not_load_is_named_with_its_cause(tmp_path, monkeypatch, source):
    (tmp_path / "torch_musa.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnavailableError, match=r"torch_musa does not load .*libmudnn"):
        open_device("musa")
