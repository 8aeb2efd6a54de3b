// Device memory is a mapping of a memory file; pinned memory is only an entry in the same table.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include "runtime.h"

namespace fake {
namespace {

constexpr size_t most_scribbled_bytes = 1 << 20;

struct Region {
  size_t size;
  Place place;
  int device = -1;
  int file = -1;
};

struct Regions {
  std::mutex lock;
  std::map<const char*, Region> by_start;
};

Regions& regions = *new Regions;

void* add_region(void* start, Region region) {
  if (start == MAP_FAILED) return nullptr;
  std::lock_guard guard(regions.lock);
  regions.by_start[static_cast<char*>(start)] = region;
  return start;
}

void* map_file(int device, int file, size_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return add_region(start, {size, Place::device, device, file});
}

size_t bytes_where(const std::function<bool(const Region&)>& counts) {
  std::lock_guard guard(regions.lock);
  size_t sum = 0;
  for (auto& [start, region] : regions.by_start) sum += counts(region) ? region.size : 0;
  return sum;
}

}  // namespace

int create_file(size_t size) {
  int file = memfd_create("fake-device", MFD_CLOEXEC);
  return file >= 0 && ftruncate(file, size) == 0 ? file : -1;
}

std::string name_of_file(int file) {
  struct stat status;
  fstat(file, &status);
  return std::to_string(getpid()) + ":" + std::to_string(file) + ":" + std::to_string(status.st_ino);
}

int open_file(const char* name) {
  int process, theirs;
  unsigned long inode;
  struct stat status;
  if (sscanf(name, "%d:%d:%lu", &process, &theirs, &inode) != 3 || process == getpid()) return -1;
  std::string path = "/proc/" + std::to_string(process) + "/fd/" + std::to_string(theirs);
  if (stat(path.c_str(), &status) != 0 || status.st_ino != inode) return -1;
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

Place place_of(const void* pointer, size_t size) {
  std::lock_guard guard(regions.lock);
  const char* start = static_cast<const char*>(pointer);
  auto next = regions.by_start.upper_bound(start);
  if (next != regions.by_start.begin()) {
    auto& [base, region] = *std::prev(next);
    if (start < base + region.size) return start + size <= base + region.size ? region.place : Place::broken;
  }
  return next != regions.by_start.end() && next->first < start + size ? Place::broken : Place::pageable;
}

size_t total_bytes() { return number("memory_bytes", 8L << 30); }

size_t free_bytes(int device) {
  size_t used = bytes_where([&](auto& region) { return region.device == device && region.file >= 0; });
  return total_bytes() - std::min(used, total_bytes());
}

void* allocate(int device, size_t size) {
  if (size > free_bytes(device)) return nullptr;
  void* start = map_file(device, create_file(size), size);
  if (start) memset(start, 0xA5, std::min(size, most_scribbled_bytes));
  return start;
}

void* reserve(int device, size_t size) {
  void* start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return add_region(start, {size, Place::device, device});
}

// The addresses are never used again and read as zeros, so work that outlives its memory gives wrong bytes.
bool release(void* start) {
  std::lock_guard guard(regions.lock);
  auto found = regions.by_start.extract(static_cast<char*>(start));
  if (!found) return false;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  mmap(start, found.mapped().size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (found.mapped().file >= 0) close(found.mapped().file);
  return true;
}

std::string export_memory(const void* start) {
  std::lock_guard guard(regions.lock);
  auto found = regions.by_start.find(static_cast<const char*>(start));
  if (found == regions.by_start.end() || found->second.file < 0) return "";
  return name_of_file(found->second.file) + "@" + std::to_string(card_of(found->second.device));
}

// Memory opens only on the card that holds it.
void* open_memory(int device, const char* name) {
  const char* card = strchr(name, '@');
  int file = card && atoi(card + 1) == card_of(device) ? open_file(name) : -1;
  return file < 0 ? nullptr : map_file(device, file, lseek(file, 0, SEEK_END));
}

Pinning pin(void* start, size_t size) {
  if (!size || (reinterpret_cast<uintptr_t>(start) | size) % getpagesize()) return Pinning::unaligned;
  if (place_of(start, size) != Place::pageable) return Pinning::overlaps;
  size_t pinned = bytes_where([](auto& region) { return region.place == Place::pinned; });
  size_t largest = number("largest_pin_bytes", -1), total = number("total_pin_bytes", -1);
  if (size > largest || pinned + size > total) return Pinning::refused;
  add_region(start, {size, Place::pinned});
  count("pinned_bytes", size);
  return Pinning::done;
}

bool unpin(void* start) {
  if (place_of(start, 1) != Place::pinned) return false;
  std::lock_guard guard(regions.lock);
  auto found = regions.by_start.extract(static_cast<char*>(start));
  if (found) count("pinned_bytes", -found.mapped().size);
  return bool(found);
}

}  // namespace fake
