// The copy engine.
#include <algorithm>
#include <cstring>

#include "runtime.h"

namespace fake {

bool is_valid(const Copy& copy) {
  return copy.target && copy.source && place_of(copy.target, copy.size) != Place::broken &&
         place_of(copy.source, copy.size) != Place::broken;
}

void copy(std::vector<Copy> batch, Stream* stream) {
  count("copy_calls");
  queue(std::move(batch), stream);
}

void queue(std::vector<Copy> batch, Stream* stream) {
  bool pageable = std::any_of(batch.begin(), batch.end(), [](const Copy& one) {
    return place_of(one.target, one.size) == Place::pageable || place_of(one.source, one.size) == Place::pageable;
  });
  count("copy_tasks");
  count("copy_entries", batch.size());
  enqueue(stream, [batch = std::move(batch)] {
    for (auto one = batch.rbegin(); one != batch.rend(); ++one) memmove(one->target, one->source, one->size);
  });
  if (pageable) synchronize(stream);
}

}  // namespace fake
