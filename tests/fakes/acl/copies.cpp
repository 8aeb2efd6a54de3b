// Plain and batched copies, with the vendor's limits.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "common.h"

constexpr uintptr_t on_device_alignment = 64;

static bool on_device(const void* pointer) { return fake::place_of(pointer, 1) == fake::Place::device; }

static aclError check_copy(const fake::Copy& copy, size_t room, aclrtMemcpyKind kind) {
  bool to_device = on_device(copy.target), from_device = on_device(copy.source);
  aclrtMemcpyKind actual = from_device ? (to_device ? ACL_MEMCPY_DEVICE_TO_DEVICE : ACL_MEMCPY_DEVICE_TO_HOST)
                                       : (to_device ? ACL_MEMCPY_HOST_TO_DEVICE : ACL_MEMCPY_HOST_TO_HOST);
  REQUIRE(copy.size <= room, ACL_ERROR_RT_PARAM_INVALID);
  REQUIRE(fake::is_valid(copy), ACL_ERROR_RT_PARAM_INVALID);
  REQUIRE(kind == actual || kind == ACL_MEMCPY_DEFAULT, ACL_ERROR_RT_PARAM_INVALID);
  return ACL_SUCCESS;
}

aclError aclrtMemcpy(void* target, size_t room, const void* source, size_t size, aclrtMemcpyKind kind) {
  ENTER_ON_DEVICE();
  if (aclError status = check_copy({target, source, size}, room, kind)) return status;
  memmove(target, source, size);
  return ACL_SUCCESS;
}

aclError aclrtMemcpyAsync(void* target, size_t room, const void* source, size_t size, aclrtMemcpyKind kind,
                          aclrtStream stream) {
  // The main thread is never slowed, so its direct calls overtake those of torch_npu's queue thread.
  if (gettid() != getpid()) usleep(1000 * fake::number("queue_lag_ms", 0));
  ENTER_ON_STREAM(stream);
  if (aclError status = check_copy({target, source, size}, room, kind)) return status;
  uintptr_t addresses = reinterpret_cast<uintptr_t>(target) | reinterpret_cast<uintptr_t>(source);
  REQUIRE(!on_device(target) || !on_device(source) || addresses % on_device_alignment == 0,
          ACL_ERROR_RT_PARAM_INVALID);
  fake::copy({{target, source, size}}, as_stream(stream));
  return ACL_SUCCESS;
}

// On A2 and A3 the runtime loops: each entry is checked, and then becomes a task of its own.
aclError aclrtMemcpyBatchAsync(void** targets, size_t* rooms, void** sources, size_t* sizes, size_t entries,
                               aclrtMemcpyBatchAttr* attributes, size_t* firsts, size_t attribute_count,
                               size_t* failed, aclrtStream stream) {
  ENTER_ON_STREAM(stream);
  REQUIRE(failed, ACL_ERROR_RT_PARAM_INVALID);
  *failed = SIZE_MAX;
  REQUIRE(entries > 0, ACL_ERROR_RT_PARAM_INVALID);
  REQUIRE(attribute_count > 0 && attribute_count <= entries && firsts[0] == 0, ACL_ERROR_RT_PARAM_INVALID);
  fake::count("copy_calls");
  for (size_t entry = 0, current = 0; entry < entries; entry++) {
    *failed = entry;
    if (current + 1 < attribute_count && firsts[current + 1] == entry) current++;
    const aclrtMemcpyBatchAttr& about = attributes[current];
    bool to_device = about.dstLoc.type == ACL_MEM_LOCATION_TYPE_DEVICE;
    auto [device, host] = to_device ? std::tie(about.dstLoc, about.srcLoc) : std::tie(about.srcLoc, about.dstLoc);
    REQUIRE(device.type == ACL_MEM_LOCATION_TYPE_DEVICE && host.type == ACL_MEM_LOCATION_TYPE_HOST,
            ACL_ERROR_RT_PARAM_INVALID);
    REQUIRE(int(device.id) == thread_device, ACL_ERROR_RT_PARAM_INVALID);
    REQUIRE(about.dstLoc.type == attributes[0].dstLoc.type, ACL_ERROR_RT_PARAM_INVALID);
    REQUIRE(std::count(about.rsv, std::end(about.rsv), 0) == sizeof about.rsv, ACL_ERROR_RT_PARAM_INVALID);
    REQUIRE(sizes[entry] > 0, ACL_ERROR_RT_PARAM_INVALID);
    fake::Copy copy{targets[entry], sources[entry], sizes[entry]};
    aclrtMemcpyKind kind = to_device ? ACL_MEMCPY_HOST_TO_DEVICE : ACL_MEMCPY_DEVICE_TO_HOST;
    if (aclError status = check_copy(copy, rooms[entry], kind)) return status;
    fake::queue({copy}, as_stream(stream));
  }
  *failed = SIZE_MAX;
  return ACL_SUCCESS;
}
