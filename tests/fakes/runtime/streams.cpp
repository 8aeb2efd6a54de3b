// Streams are threads that run late, so that a missing wait reads old bytes. A task starts when something
// waits for it, when it has been polled for a while, or delay_ms after it was queued; never while hold is set.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>
#include <thread>

#include "runtime.h"

namespace fake {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

struct Task {
  std::function<void()> work;
  Clock::time_point due;
};

// Tasks are numbered from 1 in each stream.
struct Stream {
  int device;
  std::deque<Task> tasks;
  uint64_t queued = 0, wanted = 0, ended = 0;
  int polls = 0;
  std::condition_variable wake;
};

// What other processes see of an event: how many records were queued, and how many of them have ended.
struct SharedCounts {
  std::atomic<uint64_t> queued, ended;
};

struct Event {
  Stream* stream = nullptr;  // With task, the latest record in this process.
  uint64_t task = 0;
  int polls = 0;
  std::shared_ptr<Clock::time_point> time;
  int file = -1;
  SharedCounts* shared = nullptr;
  bool opened = false;
};

namespace {

constexpr size_t most_devices = 16;
constexpr int polls_that_start_work = 8;

struct Streams {
  std::mutex lock;
  std::condition_variable progress;
  std::set<const void*> all;
};

Streams& streams = *new Streams;

void run_tasks(Stream* stream) {
  std::unique_lock guard(streams.lock);
  for (;;) {
    stream->wake.wait(guard, [&] { return !stream->tasks.empty(); });
    stream->wake.wait_until(guard, stream->tasks.front().due, [&] { return stream->wanted > stream->ended; });
    Task task = std::move(stream->tasks.front());
    stream->tasks.pop_front();
    guard.unlock();
    while (number("hold", 0)) std::this_thread::sleep_for(200us);
    task.work();
    guard.lock();
    stream->ended++;
    streams.progress.notify_all();
  }
}

// These three need the lock.
uint64_t push(Stream* stream, std::function<void()> work) {
  if (stream->queued == 0) std::thread(run_tasks, stream).detach();
  stream->tasks.push_back({std::move(work), Clock::now() + number("delay_ms", 50) * 1ms});
  stream->wake.notify_one();
  return ++stream->queued;
}

void want(Stream* stream, uint64_t task) {
  stream->wanted = std::max(stream->wanted, task);
  stream->wake.notify_one();
}

bool poll(Stream* stream, uint64_t task, int& polls) {
  if (stream->ended >= task) {
    polls = 0;
    return true;
  }
  if (++polls >= polls_that_start_work) want(stream, task);
  return false;
}

void run_until(Stream* stream, uint64_t task) {
  std::unique_lock guard(streams.lock);
  want(stream, task);
  streams.progress.wait(guard, [&] { return stream->ended >= task; });
}

// A wait for the record that is the latest now.
std::function<void()> latest(Event* event) {
  std::lock_guard guard(streams.lock);
  if (event->opened) {
    return [shared = event->shared, record = event->shared->queued.load()] {
      while (shared->ended < record) std::this_thread::sleep_for(200us);
    };
  }
  return [stream = event->stream, task = event->task] {
    if (stream) run_until(stream, task);
  };
}

SharedCounts* map_counts(int file) {
  return static_cast<SharedCounts*>(
      mmap(nullptr, sizeof(SharedCounts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

}  // namespace

Stream* create_stream(int device) {
  std::lock_guard guard(streams.lock);
  Stream* stream = new Stream{device};
  streams.all.insert(stream);
  return stream;
}

Stream* default_stream(int device) {
  static auto& defaults = *new std::vector<Stream*>([] {
    std::vector<Stream*> made;
    while (made.size() < most_devices) made.push_back(create_stream(made.size()));
    return made;
  }());
  return defaults.at(device);
}

bool is_stream(const void* handle) {
  std::lock_guard guard(streams.lock);
  return streams.all.count(handle);
}

int device_of(const Stream* stream) { return stream->device; }

void enqueue(Stream* stream, std::function<void()> work) {
  std::lock_guard guard(streams.lock);
  push(stream, std::move(work));
}

bool query(Stream* stream) {
  std::lock_guard guard(streams.lock);
  return poll(stream, stream->queued, stream->polls);
}

void synchronize(Stream* stream) {
  count("blocking_waits");
  std::unique_lock guard(streams.lock);
  uint64_t last = stream->queued;
  guard.unlock();
  run_until(stream, last);
}

void synchronize_all() {
  std::unique_lock guard(streams.lock);
  auto all = streams.all;
  guard.unlock();
  for (const void* stream : all) synchronize(static_cast<Stream*>(const_cast<void*>(stream)));
}

Event* create_event(bool shareable) {
  Event* event = new Event;
  if (shareable) event->shared = map_counts(event->file = create_file(sizeof(SharedCounts)));
  return event;
}

// The shared counts stay mapped, for tasks that are still queued.
void destroy(Event* event) {
  if (event->file >= 0) close(event->file);
  delete event;
}

void record(Event* event, Stream* stream) {
  std::lock_guard guard(streams.lock);
  auto time = event->time = std::make_shared<Clock::time_point>();
  uint64_t record = event->shared ? ++event->shared->queued : 0;
  event->stream = stream;
  event->polls = 0;
  event->task = push(stream, [time, record, shared = event->shared] {
    *time = Clock::now();
    if (shared && shared->ended < record) shared->ended = record;
  });
}

void wait(Stream* stream, Event* event) { enqueue(stream, latest(event)); }

bool was_recorded(Event* event) {
  std::lock_guard guard(streams.lock);
  return event->opened ? event->shared->queued > 0 : event->stream != nullptr;
}

bool query(Event* event) {
  std::lock_guard guard(streams.lock);
  if (event->opened) return event->shared->ended >= event->shared->queued;
  return !event->stream || poll(event->stream, event->task, event->polls);
}

void synchronize(Event* event) { latest(event)(); }

float milliseconds_between(Event* start, Event* end) {
  return std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
}

bool export_event(Event* event, char* handle) {
  if (event->file >= 0) strncpy(handle, name_of_file(event->file).c_str(), handle_bytes);
  return event->file >= 0;
}

Event* open_event(const char* handle) {
  int file = open_file(std::string(handle, handle_bytes).c_str());
  if (file < 0) return nullptr;
  Event* event = new Event;
  event->shared = map_counts(event->file = file);
  event->opened = true;
  return event;
}

}  // namespace fake
