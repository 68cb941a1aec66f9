// Memory for buffers that is mapped once and used over and over.
#pragma once
#include <map>

#include "core/source.h"

namespace tensorferry {

// An Arena is not thread-safe. Its pages count as resident only once they have been touched.
class Arena {
 public:
  explicit Arena(std::int64_t bytes);
  Arena(const Arena&) = delete;
  ~Arena();

  [[nodiscard]] MutableBytes all() const { return memory_; }

  // Allocates the lowest free range of that size. Returns null if there is none.
  [[nodiscard]] std::byte* take(std::int64_t bytes);
  void give_back(std::byte* start) { taken_.erase(start); }

 private:
  MutableBytes memory_;
  std::map<std::byte*, std::int64_t> taken_;
};

}  // namespace tensorferry
