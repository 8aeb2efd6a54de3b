"""Tensors on the fake device. Their memory is real, and their operators run late, on the current stream.

To offer another operator, name it in `KERNELS`. Any that is not named fails, as not implemented.
"""

import atexit
import ctypes
import itertools
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.fakes.switches import library
from tests.fakes.torch_device import native
from tests.fakes.torch_device.native import HANDLE_BYTES, runtime, state, tensors

# The CPU's kernel does the work. A result's shape must follow from the arguments' shapes.
KERNELS = ("index_select", "index_select.out", "index_copy_", "fill_.Scalar", "zero_")
# These only rearrange sizes and strides.
VIEWS = ("as_strided", "view", "_reshape_alias", "set_.source_Storage", "set_.source_Storage_storage_offset")
# A storage starts this far into its allocation, as in a caching allocator, so IPC has an offset to carry.
_LEAD_BYTES = 512

launch_checks = []
"""Called at each launch, to raise what the vendor's runtime would."""
_queued = {}
_numbers = itertools.count()
_libraries = []


def install(device_type, dispatch_key):
    state.device_type = device_type
    tensors.register_guard(device_type.encode())
    _libraries.append(aten := torch.library.Library("aten", "IMPL"))
    aten.impl("empty.memory_format", _empty, dispatch_key)
    aten.impl("empty_strided", _empty_strided, dispatch_key)
    aten.impl("copy_", _copy, dispatch_key)
    on_cpu = torch.DispatchKeySet(torch.DispatchKey.CPU)
    for name in VIEWS:
        aten.impl(name, partial(_operator(name).redispatch, on_cpu), dispatch_key)
    for name in KERNELS:
        aten.impl(name, partial(_compute, _operator(name)), dispatch_key)
    setattr(torch.UntypedStorage, f"_share_{device_type}_", _share)
    setattr(torch.UntypedStorage, f"_new_shared_{device_type}", staticmethod(_new_shared))
    atexit.register(_drain)


def launch(kernel, *arguments, stream_id=None, **options):
    """Queue `kernel`, to be called with each device tensor seen as host memory. None is kept alive."""
    native.enter("launch")
    for check in launch_checks:
        check()
    devices = {part.device for part in _tensors_in(arguments, options) if part.device.type != "cpu"}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
    arguments, options = tree_map_only(torch.Tensor, _on_host, (arguments, options))
    _queued[number := next(_numbers)] = partial(kernel, *arguments, **options)
    index = native.index_of(next(iter(devices), None))
    runtime.launch(stream_id or native.current_stream_id(index), _run, number)


@native.KERNEL
def _run(number):
    try:
        with torch.inference_mode():
            _queued.pop(number)()
    except Exception as error:  # noqa: BLE001 - as on hardware, it fails every later call
        state.kernel_fault = error


def _drain():
    """A stream's thread must not call into an interpreter that is shutting down."""
    library().fake_set(b"hold", b"0")
    if _queued:
        runtime.synchronize_all()


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _tensors_in(*tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _on_host(tensor):
    if tensor.device.type == "cpu":
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _compute(operator, *arguments, **options):
    given = _tensors_in(arguments, options)
    if any(part.device.type == "cpu" and part.dim() for part in given):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator} got one on the cpu"
        )
    if operator._schema.is_mutable:
        launch(operator, *arguments, **options)
        return options.get("out", arguments[0])
    shapes, named = tree_map_only(
        torch.Tensor, partial(torch.empty_like, device="meta"), (arguments, options)
    )
    result = _allocate(operator(*shapes, **named), given[0].device)
    launch(lambda out, *rest, **more: out.copy_(operator(*rest, **more)), result, *arguments, **options)
    return result


def _copy(target, source, non_blocking=False):
    with_host = "cpu" in (target.device.type, source.device.type)
    stream_id = native.current_stream_id((source if target.device.type == "cpu" else target).device.index)
    alike = (target.dtype, target.shape) == (source.dtype, source.shape)
    plain = alike and target.is_contiguous() and source.is_contiguous()
    if not plain:
        launch(torch.Tensor.copy_, target, source)
    elif target.nbytes:
        native.enter("memcpy")
        if not runtime.copy(target.data_ptr(), source.data_ptr(), target.nbytes, stream_id):
            raise RuntimeError(f"{state.device_type} error: invalid argument")
    # torch takes a strided copy to or from the host through a pageable temporary, which blocks.
    if with_host and not (non_blocking and plain):
        runtime.synchronize_stream(stream_id)
    return target


def _empty(size, *, dtype=None, device=None, memory_format=None, **_):
    return _allocate(torch.empty(size, dtype=dtype, device="meta", memory_format=memory_format), device)


def _empty_strided(size, stride, *, dtype=None, device=None, **_):
    return _allocate(torch.empty_strided(size, stride, dtype=dtype, device="meta"), device)


def _allocate(shape, device):
    index, size = native.index_of(device), shape.untyped_storage().nbytes()
    if not (start := runtime.allocate(index, _LEAD_BYTES + size)):
        raise torch.OutOfMemoryError(f"{state.device_type} out of memory. Tried to allocate {size} bytes")
    return _move(shape, index, start, _LEAD_BYTES, size)


def _move(shape, index, start, offset, size):
    block = runtime.create_block(start, native.current_stream_id(index))
    name = f"{state.device_type}:{index}".encode()
    tensors.move_to_device(shape._cdata, name, start + offset, size, block, runtime.free_block)
    return shape


def _share(storage):
    handle = ctypes.create_string_buffer(HANDLE_BYTES)
    if not runtime.export_memory(storage.data_ptr() - _LEAD_BYTES, handle):
        raise RuntimeError("this storage cannot be shared")
    counter, event = b"/fake_counter", bytes(HANDLE_BYTES)
    return storage.device.index, handle.raw, storage.nbytes(), _LEAD_BYTES, counter, 0, event, False


def _new_shared(*fields):
    if list(map(type, fields)) != [int, bytes, int, int, bytes, int, bytes, bool]:
        raise TypeError("_new_shared takes (int, bytes, int, int, bytes, int, bytes, bool)")
    index, handle, size, offset, *_ = fields
    if not (start := runtime.open_memory(index, handle)):
        raise RuntimeError(f"{state.device_type} error: invalid resource handle")
    return _move(
        torch.empty(size, dtype=torch.uint8, device="meta"), index, start, offset, size
    ).untyped_storage()
