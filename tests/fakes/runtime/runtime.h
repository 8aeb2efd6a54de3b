// A pretend accelerator in host memory. Each fake vendor library is a thin layer over it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace fake {

// Switches (switches.cpp). One is set by fake_set, or else by the variable FAKE_<name>.
std::string text(const std::string& name, const std::string& otherwise);
long number(const std::string& name, long otherwise);
void count(const std::string& name, long times = 1);
// Counts a call, and gives the status that the switch fail_<function> injects, or 0.
int enter(const std::string& function);

// Devices. An index is this process's; a card is the machine's.
extern const char* const visible_variable;  // Each vendor's layer defines it.
int device_count();
int card_of(int index);
std::string pci_address(int card);

// Streams and events (streams.cpp).
struct Stream;
struct Event;
constexpr size_t handle_bytes = 64;
Stream* create_stream(int device);
Stream* default_stream(int device);
bool is_stream(const void* handle);
int device_of(const Stream* stream);
void enqueue(Stream* stream, std::function<void()> work);
bool query(Stream* stream);
void synchronize(Stream* stream);
void synchronize_all();
Event* create_event(bool shareable);
void destroy(Event* event);
void record(Event* event, Stream* stream);
void wait(Stream* stream, Event* event);
bool was_recorded(Event* event);
bool query(Event* event);
void synchronize(Event* event);
float milliseconds_between(Event* start, Event* end);
bool export_event(Event* event, char* handle);
Event* open_event(const char* handle);

// Memory files, which another process opens by name (memory.cpp).
int create_file(size_t size);
std::string name_of_file(int file);
int open_file(const char* name);  // Negative if it is gone or, as on hardware, this process's own.

// Memory (memory.cpp). Broken: the range runs over the end of an allocation or a registration.
enum class Place { device, pinned, pageable, broken };
enum class Pinning { done, unaligned, overlaps, refused };
Place place_of(const void* start, size_t size);
size_t total_bytes();
size_t free_bytes(int device);
void* allocate(int device, size_t size);
void* reserve(int device, size_t size);  // Device addresses, for the caller to map files into.
bool release(void* start);
std::string export_memory(const void* start);
void* open_memory(int device, const char* name);
Pinning pin(void* start, size_t size);
bool unpin(void* start);

// Copies (copies.cpp).
struct Copy {
  void* target;
  const void* source;
  size_t size;
};
bool is_valid(const Copy& copy);
// Entries run last to first, as drivers promise no order. With pageable memory this waits for the stream.
void copy(std::vector<Copy> batch, Stream* stream);
// One task of a call that the caller counts.
void queue(std::vector<Copy> batch, Stream* stream);

}  // namespace fake
