// Device memory, host memory, and both kinds of memory IPC.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "common.h"

aclError aclrtGetMemInfo(aclrtMemAttr, size_t* free, size_t* total) {
  ENTER_ON_DEVICE();
  *free = fake::free_bytes(thread_device);
  *total = fake::total_bytes();
  return ACL_SUCCESS;
}

aclError aclrtMalloc(void** start, size_t size, aclrtMemMallocPolicy) {
  ENTER_ON_DEVICE();
  REQUIRE(*start = fake::allocate(thread_device, size), ACL_ERROR_RT_MEMORY_ALLOCATION);
  return ACL_SUCCESS;
}

aclError aclrtMallocAlign32(void** start, size_t size, aclrtMemMallocPolicy policy) {
  return aclrtMalloc(start, size, policy);
}

aclError aclrtFree(void* start) {
  ENTER();
  REQUIRE(fake::release(start), ACL_ERROR_RT_PARAM_INVALID);
  return ACL_SUCCESS;
}

aclError aclrtPointerGetAttributes(const void* pointer, aclrtPtrAttributes* attributes) {
  ENTER();
  fake::Place place = fake::place_of(pointer, 1);
  *attributes = {};
  attributes->location.type = place == fake::Place::device   ? ACL_MEM_LOCATION_TYPE_DEVICE
                              : place == fake::Place::pinned ? ACL_MEM_LOCATION_TYPE_HOST
                                                             : ACL_MEM_LOCATION_TYPE_UNREGISTERED;
  return ACL_SUCCESS;
}

// POSIX has msync refuse to invalidate locked pages.
static bool is_locked(void* start, size_t size) { return msync(start, size, MS_INVALIDATE) && errno == EBUSY; }

static aclError register_host(void* start, size_t size) {
  REQUIRE(!fake::number("swapping_linux", 0) || is_locked(start, size), ACL_ERROR_RT_PARAM_INVALID);
  fake::Pinning outcome = fake::pin(start, size);
  REQUIRE(outcome != fake::Pinning::unaligned, ACL_ERROR_RT_PARAM_INVALID);
  REQUIRE(outcome != fake::Pinning::overlaps, ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  REQUIRE(outcome != fake::Pinning::refused, ACL_ERROR_RT_MEMORY_ALLOCATION);
  return ACL_SUCCESS;
}

aclError aclrtHostRegisterV2(void* start, uint64_t size, uint32_t flags) {
  ENTER_ON_DEVICE();
  REQUIRE(flags && !(flags & ~(ACL_HOST_REG_MAPPED | ACL_HOST_REG_PINNED)), ACL_ERROR_RT_PARAM_INVALID);
  REQUIRE(!(flags & ACL_HOST_REG_MAPPED) || !fake::number("mappings_full", 0), ACL_ERROR_RT_MEMORY_ALLOCATION);
  return register_host(start, size);
}

aclError aclrtHostRegister(void* start, uint64_t size, aclrtHostRegisterType type, void** alias) {
  ENTER_ON_DEVICE();
  REQUIRE(type == ACL_HOST_REGISTER_MAPPED, ACL_ERROR_RT_PARAM_INVALID);
  *alias = start;
  return register_host(start, size);
}

// Hardware gives another address than the host's. Private memory cannot be mapped twice, so this does not.
aclError aclrtHostGetDevicePointer(void* start, void** alias, uint32_t flags) {
  ENTER_ON_DEVICE();
  REQUIRE(flags == 0 && fake::place_of(start, 1) == fake::Place::pinned, ACL_ERROR_RT_PARAM_INVALID);
  *alias = start;
  return ACL_SUCCESS;
}

aclError aclrtHostUnregister(void* start) {
  ENTER_ON_DEVICE();
  REQUIRE(fake::unpin(start), ACL_ERROR_HOST_MEMORY_NOT_REGISTERED);
  return ACL_SUCCESS;
}

aclError aclrtMallocHost(void** start, size_t size) {
  ENTER();
  size_t page = getpagesize(), rounded = (size + page - 1) / page * page;
  return register_host(*start = aligned_alloc(page, rounded), rounded);
}

aclError aclrtMallocHostWithCfg(void** start, uint64_t size, aclrtMallocConfig*) { return aclrtMallocHost(start, size); }

aclError aclrtFreeHost(void* start) {
  ENTER();
  REQUIRE(fake::unpin(start), ACL_ERROR_RT_PARAM_INVALID);
  free(start);
  return ACL_SUCCESS;
}

aclError aclrtIpcMemGetExportKey(void* start, size_t, char* key, size_t length, uint64_t) {
  ENTER_ON_DEVICE();
  std::string name = fake::export_memory(start);
  REQUIRE(!name.empty() && name.size() < length, ACL_ERROR_RT_PARAM_INVALID);
  strncpy(key, name.c_str(), length);
  return ACL_SUCCESS;
}

aclError aclrtIpcMemImportByKey(void** start, const char* key, uint64_t) {
  ENTER_ON_DEVICE();
  REQUIRE(*start = fake::open_memory(thread_device, key), ACL_ERROR_RT_PARAM_INVALID);
  return ACL_SUCCESS;
}

aclError aclrtIpcMemSetImportPid(const char*, int32_t*, size_t) { return ACL_SUCCESS; }

aclError aclrtIpcMemClose(const char*) {
  ENTER();
  return ACL_SUCCESS;
}

// Expandable segments. A handle of physical memory is a file descriptor.

static int file_of(aclrtDrvMemHandle handle) { return reinterpret_cast<intptr_t>(handle); }

aclError aclrtReserveMemAddress(void** start, size_t size, size_t, void*, uint64_t) {
  ENTER();
  REQUIRE(*start = fake::reserve(thread_device, size), ACL_ERROR_RT_MEMORY_ALLOCATION);
  return ACL_SUCCESS;
}

aclError aclrtReleaseMemAddress(void* start) { return aclrtFree(start); }

aclError aclrtMallocPhysical(aclrtDrvMemHandle* handle, size_t size, const aclrtPhysicalMemProp*, uint64_t) {
  ENTER_ON_DEVICE();
  intptr_t file = fake::create_file(size);
  REQUIRE(file >= 0, ACL_ERROR_RT_MEMORY_ALLOCATION);
  *handle = reinterpret_cast<aclrtDrvMemHandle>(file);
  return ACL_SUCCESS;
}

aclError aclrtFreePhysical(aclrtDrvMemHandle handle) { return close(file_of(handle)); }

aclError aclrtMapMem(void* start, size_t size, size_t offset, aclrtDrvMemHandle handle, uint64_t) {
  ENTER_ON_DEVICE();
  void* mapped = mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file_of(handle), offset);
  REQUIRE(mapped == start, ACL_ERROR_RT_PARAM_INVALID);
  return ACL_SUCCESS;
}

aclError aclrtUnmapMem(void*) { return ACL_SUCCESS; }

aclError aclrtMemExportToShareableHandle(aclrtDrvMemHandle handle, aclrtMemHandleType, uint64_t, uint64_t* shared) {
  ENTER_ON_DEVICE();
  *shared = uint64_t(getpid()) << 32 | file_of(handle);
  return ACL_SUCCESS;
}

aclError aclrtMemSetPidToShareableHandle(uint64_t, int32_t*, size_t) { return ACL_SUCCESS; }

aclError aclrtMemImportFromShareableHandle(uint64_t shared, int32_t, aclrtDrvMemHandle* handle) {
  ENTER_ON_DEVICE();
  std::string path = "/proc/" + std::to_string(shared >> 32) + "/fd/" + std::to_string(uint32_t(shared));
  intptr_t file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  REQUIRE(file >= 0, ACL_ERROR_RT_PARAM_INVALID);
  *handle = reinterpret_cast<aclrtDrvMemHandle>(file);
  return ACL_SUCCESS;
}
