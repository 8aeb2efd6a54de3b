"""The CUDA backend's own parts, and the fake against torch's stubs."""

import ast
import ctypes
import inspect
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import pytest
import torch

from kvhal.hal import Copier, DeviceError, Feature, State, UnavailableError, load_kernel
from kvhal_backends import cuda
from kvhal_backends.library import Library
from tests.backends.on_any_device import in_new_thread
from tests.backends.paged import (
    assert_copies_one_by_one,
    assert_uses_the_devices_address_of_host_memory,
    calls_for,
    layers,
)
from tests.fakes import counted, library, switched
from tests.fakes.torch_cuda import NATIVE
from tests.fakes.torch_device.native import properties
from tests.kernels.harness import check, plan_of

STUBS = ast.parse((Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text())


def declared(scope):
    return {
        node.target.id if isinstance(node, ast.AnnAssign) else node.name: node
        for node in scope.body
        if isinstance(node, ast.AnnAssign | ast.FunctionDef | ast.ClassDef)
    }


def parameters(stub):
    return [one.arg for one in stub.args.args if one.arg not in ("self", "cls")]


@pytest.mark.parametrize("name", NATIVE)
def test_the_native_half_is_as_torch_declares_it(name):
    stub, fake = declared(STUBS)[name], NATIVE[name]
    if isinstance(stub, ast.FunctionDef):
        assert list(inspect.signature(fake).parameters) == parameters(stub)
    elif isinstance(stub, ast.ClassDef):
        members, instance = declared(stub), fake()
        for member in (one for one in dir(instance) if not one.startswith("_")):
            assert member in members
            if isinstance(members[member], ast.FunctionDef):
                assert list(inspect.signature(getattr(instance, member)).parameters) == parameters(
                    members[member]
                )


def test_properties_and_storage_ipc_have_torchs_names():
    assert set(properties(0)) <= set(declared(declared(STUBS)["_CudaDeviceProperties"]))
    assert {"_share_cuda_", "_new_shared_cuda"} <= set(dir(torch._C.StorageBase))


def test_it_describes_itself(device):
    assert device.info.identity == "11111111-1111-1111-1111-111111111111"
    assert device.info.versions == {
        "torch": torch.__version__,
        "cuda": "13.0",
        "driver": "13.0",
        "architecture": "sm_90",
    }


@pytest.mark.parametrize(
    ("switches", "reason"),
    [
        ({"driver_version": 12040}, "supports CUDA 12.4 and torch needs 13.0"),
        ({"fail_cuInit": 803}, "does not start .cuInit returned 803"),
    ],
)
def test_a_faulty_driver_is_named(backend, switches, reason):
    with switched(**switches), pytest.raises(UnavailableError, match=reason):
        backend.count()


def test_a_missing_driver_is_named(backend, monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "_driver", lambda: Library(str(tmp_path / "libcuda.so.1")))
    with switched(cards=0), pytest.raises(UnavailableError, match="there is no NVIDIA driver"):
        backend.count()


def test_the_asynchronous_allocator_has_no_memory_ipc(backend):
    with switched(async_allocator=1):
        capability = backend(0).capability(Feature.MEMORY_IPC)
    assert capability.state is State.ABSENT
    assert "cudaMallocAsync" in capability.reason


def test_memory_with_no_device_address_is_still_pinned(device):
    with switched(fail_cuMemHostGetDevicePointer_v2=801):
        host = device.allocate_host(4096)
    assert host.pinned
    assert host.device_address is None


def test_submitted_work_can_call_the_driver_from_a_new_thread(device):
    driver, stream, batch = library(), device.create_stream(), c_void_p()
    memory, source, target = device.allocate(8), device.allocate_host(8), device.allocate_host(8)
    source.view[:] = b"abcdefgh"
    assert driver.cuGetProcAddress_v2(b"cuMemcpyBatchAsync", byref(batch), 12080, c_uint64(0), None) == 0
    copy_batch, statuses = ctypes.CFUNCTYPE(ctypes.c_int, *[c_void_p] * 9)(batch.value), []
    pair, in_stream_order = c_uint64 * 2, (ctypes.c_int * 6)(1)

    def work():
        handle, at = c_void_p(stream.native_handle()), memory.data_ptr()
        statuses.append(driver.cuMemcpyAsync(c_uint64(at), c_uint64(source.address), c_size_t(8), handle))
        entries = (pair(target.address, target.address + 4), pair(at + 4, at), pair(4, 4), 2)
        statuses.append(copy_batch(*entries, in_stream_order, pair(), 1, pair(), handle))

    in_new_thread(work)
    before = counted("cuMemcpyBatchAsync")
    in_new_thread(lambda: stream.submit(work))
    stream.synchronize(30)
    no_context = 201
    assert statuses == [no_context, no_context, 0, 0]
    assert bytes(target.view) == b"efghabcd"
    assert counted("cuMemcpyBatchAsync") == before + 1


def test_under_wsl_the_batched_copy_is_never_called(device):
    before = counted("cuMemcpyBatchAsync")
    with switched(wsl=1):
        assert_copies_one_by_one(device, "as under WSL2")
    assert counted("cuMemcpyBatchAsync") == before


def test_dma_loops_where_the_driver_offers_no_batched_copy(device):
    with switched(fail_cuGetProcAddress_v2=1):
        assert_copies_one_by_one(device, "the driver has no cuMemcpyBatchAsync")


def test_the_native_kernel_is_one_launch_of_a_bounded_grid(device):
    copier = Copier(device, "native")
    assert calls_for(copier, layers(1, 1)) == (1, 1)
    before = counted("thread_blocks")
    assert calls_for(copier, layers(40, 24, slots=4)) == (1, 1)
    assert counted("thread_blocks") - before == 2 * 32  # calls_for copies twice.


def test_a_native_kernel_that_does_not_load_leaves_the_name_to_dma(device, monkeypatch):
    monkeypatch.setattr(device, "loaded_kernels", {})
    with switched(fail_cudaFuncGetAttributes=209):
        _, capability = load_kernel(device, "native")
    assert capability.reason.startswith("cuMemcpyBatchAsync; the CUDA kernel does not load")
    check(layers(2, 2), device, Copier(device, "native").copy)


def test_the_native_kernel_uses_the_devices_address_of_host_memory(device):
    assert_uses_the_devices_address_of_host_memory(load_kernel(device, "native")[0])


def test_a_refused_launch_is_the_hals_error(device):
    copier, plan = Copier(device, "native"), plan_of(layers(2, 2), device)
    with switched(fail_launch=1), pytest.raises(DeviceError, match="the CUDA kernel did not launch"):
        copier.copy(plan, device.create_stream()).wait(30)
