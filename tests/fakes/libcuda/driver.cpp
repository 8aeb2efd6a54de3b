// A fake libcuda.so.1. It is defined against cuda.h, so a wrong signature does not compile, and functions
// get the versioned names that the header gives them: those are also the names of their counters.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstring>
#include <type_traits>

#include "../runtime/runtime.h"

const char* const fake::visible_variable = "CUDA_VISIBLE_DEVICES";

// A context is its device's index plus one. Nothing but a push gives a thread one, not even torch.
static thread_local std::vector<CUcontext> contexts;

#define REQUIRE(condition, status) \
  if (!(condition)) return status
#define ENTER() \
  if (int injected = fake::enter(__func__)) return CUresult(injected)
#define ENTER_IN_CONTEXT() \
  ENTER();                 \
  REQUIRE(!contexts.empty(), CUDA_ERROR_INVALID_CONTEXT)
#define ENTER_ON_STREAM(stream)                                \
  ENTER_IN_CONTEXT();                                          \
  REQUIRE(fake::is_stream(stream), CUDA_ERROR_INVALID_VALUE); \
  REQUIRE(context_of(fake::device_of(as_stream(stream))) == contexts.back(), CUDA_ERROR_INVALID_HANDLE)

static CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(device + 1L); }
static fake::Stream* as_stream(CUstream stream) { return reinterpret_cast<fake::Stream*>(stream); }
static void* as_pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
static int driver_version() { return fake::number("driver_version", 13000); }

CUresult cuInit(unsigned flags) {
  ENTER();
  REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
  return fake::device_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = driver_version();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult status, const char** words) {
  *words = status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused by the fake driver";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  ENTER();
  REQUIRE(index >= 0 && index < fake::device_count(), CUDA_ERROR_INVALID_DEVICE);
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER();
  REQUIRE(device >= 0 && device < fake::device_count(), CUDA_ERROR_INVALID_DEVICE);
  REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, CUDA_ERROR_INVALID_VALUE);
  *value = !fake::number("wsl", 0);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* address, int length, CUdevice device) {
  ENTER();
  strncpy(address, fake::pci_address(fake::card_of(device)).c_str(), length);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER();
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER();
  REQUIRE(context, CUDA_ERROR_INVALID_CONTEXT);
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER_IN_CONTEXT();
  if (context) *context = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* start, size_t size, unsigned flags) {
  ENTER_IN_CONTEXT();
  REQUIRE(!(flags & ~(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)), CUDA_ERROR_INVALID_VALUE);
  fake::Pinning outcome = fake::pin(start, size);
  REQUIRE(outcome != fake::Pinning::unaligned, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(outcome != fake::Pinning::overlaps, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  REQUIRE(outcome != fake::Pinning::refused, CUDA_ERROR_OUT_OF_MEMORY);
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* alias, void* start, unsigned flags) {
  ENTER_IN_CONTEXT();
  REQUIRE(flags == 0 && fake::place_of(start, 1) == fake::Place::pinned, CUDA_ERROR_INVALID_VALUE);
  *alias = reinterpret_cast<CUdeviceptr>(start);
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* start) {
  ENTER_IN_CONTEXT();
  return fake::unpin(start) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream handle) {
  if (!handle && !contexts.empty()) {
    handle = reinterpret_cast<CUstream>(fake::default_stream(reinterpret_cast<intptr_t>(contexts.back()) - 1));
  }
  ENTER_ON_STREAM(handle);
  fake::Copy copy{as_pointer(target), as_pointer(source), size};
  REQUIRE(fake::is_valid(copy), CUDA_ERROR_INVALID_VALUE);
  fake::copy({copy}, as_stream(handle));
  return CUDA_SUCCESS;
}

// The form of CUDA 12.8, which refuses the default stream. The header of CUDA 13 gives its name to a later one.
#undef cuMemcpyBatchAsync
extern "C" CUresult cuMemcpyBatchAsync(CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes, size_t entries,
                                       CUmemcpyAttributes* attributes, size_t* firsts, size_t attribute_count,
                                       size_t* failed, CUstream stream) {
  ENTER_ON_STREAM(stream);
  REQUIRE(failed, CUDA_ERROR_INVALID_VALUE);
  *failed = SIZE_MAX;
  REQUIRE(attribute_count > 0 && attribute_count <= entries && firsts[0] == 0, CUDA_ERROR_INVALID_VALUE);
  for (size_t at = 0; at < attribute_count; at++) {
    // The other orders are legal, but let the driver read a source before the stream has written it.
    REQUIRE(attributes[at].srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!(attributes[at].flags & ~CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE), CUDA_ERROR_INVALID_VALUE);
  }
  std::vector<fake::Copy> batch;
  for (size_t entry = 0; entry < entries; entry++) {
    *failed = entry;
    batch.push_back({as_pointer(targets[entry]), as_pointer(sources[entry]), sizes[entry]});
    REQUIRE(sizes[entry] > 0 && fake::is_valid(batch.back()), CUDA_ERROR_INVALID_VALUE);
  }
  *failed = SIZE_MAX;
  if (fake::number("wsl", 0)) return CUDA_SUCCESS;  // The device faults on the host's addresses later.
  fake::copy(std::move(batch), as_stream(stream));
  return CUDA_SUCCESS;
}
static_assert(std::is_same_v<decltype(&cuMemcpyBatchAsync), PFN_cuMemcpyBatchAsync_v12080>);

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* result) {
  static const struct {
    const char* name;
    int since, until;
    void* function;
  } offered[] = {
      {"cuMemcpyAsync", 4000, INT32_MAX, reinterpret_cast<void*>(cuMemcpyAsync)},
      {"cuMemcpyBatchAsync", 12080, 13000, reinterpret_cast<void*>(cuMemcpyBatchAsync)},
  };
  ENTER();
  *function = nullptr;
  REQUIRE(version <= driver_version(), CUDA_ERROR_INVALID_VALUE);
  for (auto& one : offered) {
    if (!strcmp(name, one.name) && one.since <= version && version < one.until) *function = one.function;
  }
  if (result) *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
