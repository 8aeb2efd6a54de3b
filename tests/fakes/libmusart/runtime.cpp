// A fake libmusart.so. No MUSA header is public: signatures follow the vendor's published callers, and the
// numbers of statuses and flags are CUDA's.
#include <cstring>
#include <utility>

#include "../runtime/runtime.h"

const char* const fake::visible_variable = "MUSA_VISIBLE_DEVICES";

enum Status { success = 0, invalid_value = 1, no_memory = 2, already_registered = 712, not_registered = 713 };
constexpr unsigned portable_and_mapped = 3;

// A failure stays until musaGetLastError reads it, and the fake torch_musa's next launch trips over it.
static thread_local int last_error = success;

#define REQUIRE(condition, status) \
  if (!(condition)) return last_error = status
#define ENTER() \
  if (int injected = fake::enter(__func__)) return last_error = injected

extern "C" {

int musaGetLastError() { return std::exchange(last_error, success); }

const char* musaGetErrorString(int status) {
  return status == no_memory ? "out of memory" : "refused by the fake runtime";
}

int musaDriverGetVersion(int* version) {
  ENTER();
  *version = fake::number("driver_version", 50100);
  return success;
}

int musaRuntimeGetVersion(int* version) {
  ENTER();
  *version = fake::number("runtime_version", 50100);
  return success;
}

int musaDeviceGetPCIBusId(char* address, int length, int device) {
  ENTER();
  strncpy(address, fake::pci_address(fake::card_of(device)).c_str(), length);
  return success;
}

int musaHostRegister(void* start, size_t size, unsigned flags) {
  ENTER();
  REQUIRE(!(flags & ~portable_and_mapped), invalid_value);
  fake::Pinning outcome = fake::pin(start, size);
  REQUIRE(outcome != fake::Pinning::unaligned, invalid_value);
  REQUIRE(outcome != fake::Pinning::overlaps, already_registered);
  REQUIRE(outcome != fake::Pinning::refused, no_memory);
  return success;
}

int musaHostGetDevicePointer(void** alias, void* start, unsigned flags) {
  ENTER();
  REQUIRE(flags == 0 && fake::place_of(start, 1) == fake::Place::pinned, invalid_value);
  *alias = start;
  return success;
}

int musaHostUnregister(void* start) {
  ENTER();
  REQUIRE(fake::unpin(start), not_registered);
  return success;
}

int musaMemcpyAsync(void* target, const void* source, size_t size, int kind, fake::Stream* stream) {
  ENTER();
  constexpr int inferred = 4;
  int actual = (fake::place_of(target, 1) == fake::Place::device) + 2 * (fake::place_of(source, 1) == fake::Place::device);
  REQUIRE(kind == actual || kind == inferred, invalid_value);
  REQUIRE(fake::is_stream(stream) && fake::is_valid({target, source, size}), invalid_value);
  fake::copy({{target, source, size}}, stream);
  return success;
}

// With the arguments of CUDA 12.8. The limit is the one that the vendor's own caller keeps to.
int musaMemcpyBatchAsync(void** targets, void** sources, size_t* sizes, size_t entries, const int* attributes,
                         size_t* firsts, size_t attribute_count, size_t* failed, fake::Stream* stream) {
  ENTER();
  constexpr int in_stream_order = 1;
  REQUIRE(fake::is_stream(stream) && failed && entries > 0 && entries <= 1024, invalid_value);
  REQUIRE(attribute_count == 1 && firsts[0] == 0 && attributes[0] == in_stream_order, invalid_value);
  std::vector<fake::Copy> batch;
  for (*failed = 0; *failed < entries; ++*failed) {
    batch.push_back({targets[*failed], sources[*failed], sizes[*failed]});
    REQUIRE(batch.back().size > 0 && fake::is_valid(batch.back()), invalid_value);
  }
  fake::copy(std::move(batch), stream);
  return success;
}

}  // extern "C"
