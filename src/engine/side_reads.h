// The budget gives each thread one open chunk. A mean holds a chunk of each of its arrays open at once, and
// the further ones are side reads, which share an allowance of memory.
#pragma once
#include <atomic>
#include <memory>
#include <string>

#include "core/tensor.h"

namespace tensorferry {

// It is safe to use from several threads at once.
class SideReads {
 public:
  explicit SideReads(std::string scratch) : scratch_(std::move(scratch)) {}

  // Returns the memory that an open chunk of `source` holds as a side read.
  [[nodiscard]] static std::int64_t cost_of(const Source& source);

  // Adds `bytes` to the allowance, which starts at zero.
  void allow(std::int64_t bytes) { unused_ += bytes; }

  // Returns the stored array `array`, read within the allowance of `reads`. A chunk that finds none left is
  // decoded into a scratch file. A remote chunk is read in full as it is opened, since downloads arrive one
  // after the other.
  [[nodiscard]] static Tensor limited(const Tensor& array, std::shared_ptr<SideReads> reads);

 private:
  class Array;
  class Reader;

  std::string scratch_;
  std::atomic<std::int64_t> unused_ = 0;
};

}  // namespace tensorferry
