#include "engine/arena.h"

#include <sys/mman.h>

#include "core/error.h"
#include "core/text.h"

namespace tensorferry {

Arena::Arena(std::int64_t bytes) {
  if (bytes == 0) return;
  void* start =
      ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    throw advise(invalid("the system refused {} of memory", format_bytes(bytes)), {},
                 "give a smaller --memory");
  }
  ::madvise(start, bytes, MADV_HUGEPAGE);
  memory_ = {static_cast<std::byte*>(start), static_cast<std::size_t>(bytes)};
}

Arena::~Arena() {
  if (!memory_.empty()) ::munmap(memory_.data(), memory_.size());
}

std::byte* Arena::take(std::int64_t bytes) {
  std::byte* start = memory_.data();
  for (const auto& [other, length] : taken_) {
    if (other - start >= bytes) break;
    start = other + length;
  }
  if (memory_.data() + memory_.size() - start < bytes) return nullptr;
  taken_.emplace(start, bytes);
  return start;
}

}  // namespace tensorferry
