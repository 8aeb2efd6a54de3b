// The runtime as C functions, for the torch devices that are written in Python.
#include <cstring>

#include "../runtime/runtime.h"

using namespace fake;

namespace {

struct Block {
  void* start;
  Stream* stream;
};

}  // namespace

extern "C" {

int fake_enter(const char* function) { return enter(function); }
long fake_number(const char* name, long otherwise) { return number(name, otherwise); }
int fake_device_count() { return device_count(); }
int fake_card_of(int device) { return card_of(device); }
size_t fake_total_bytes() { return total_bytes(); }
size_t fake_free_bytes(int device) { return free_bytes(device); }

Stream* fake_create_stream(int device) { return create_stream(device); }
Stream* fake_default_stream(int device) { return default_stream(device); }
bool fake_query_stream(Stream* stream) { return query(stream); }
void fake_synchronize_stream(Stream* stream) { synchronize(stream); }
void fake_synchronize_all() { synchronize_all(); }
void fake_launch(Stream* stream, void (*kernel)(long), long argument) {
  enqueue(stream, [=] { kernel(argument); });
}
bool fake_copy(void* target, const void* source, size_t size, Stream* stream) {
  bool valid = is_valid({target, source, size});
  if (valid) copy({{target, source, size}}, stream);
  return valid;
}

Event* fake_create_event(bool shareable) { return create_event(shareable); }
void fake_destroy_event(Event* event) { destroy(event); }
void fake_record(Event* event, Stream* stream) { record(event, stream); }
void fake_wait(Stream* stream, Event* event) { wait(stream, event); }
bool fake_query_event(Event* event) { return query(event); }
void fake_synchronize_event(Event* event) { synchronize(event); }
float fake_milliseconds_between(Event* start, Event* end) { return milliseconds_between(start, end); }
bool fake_export_event(Event* event, char* handle) { return export_event(event, handle); }
Event* fake_open_event(const char* handle) { return open_event(handle); }

void* fake_allocate(int device, size_t size) { return allocate(device, size); }
void* fake_open_memory(int device, const char* handle) { return open_memory(device, handle); }
bool fake_export_memory(const void* start, char* handle) {
  return *strncpy(handle, export_memory(start).c_str(), handle_bytes);
}

// As in torch's caching allocator, a freed block stays safe for the stream it was allocated on, and no other.
void* fake_create_block(void* start, Stream* stream) { return new Block{start, stream}; }
void fake_free_block(Block* block) {
  if (query(block->stream)) {
    release(block->start);
  } else {
    enqueue(block->stream, [start = block->start] { release(start); });
  }
  delete block;
}

}  // extern "C"
