// Where a format stores a shared prefix once, a small file can spell out far more than fits in memory.
#pragma once
#include "core/box.h"
#include "core/error.h"

namespace tensorferry {

class NameLimit {
 public:
  // Call it for each name that is kept. Throws Error once they take too much in all.
  void count(std::size_t bytes) {
    bytes_ += bytes;
    if (bytes_ > 128 * kMiB) throw invalid("its names take more than the limit of 128 MiB");
  }

 private:
  std::size_t bytes_ = 0;
};

}  // namespace tensorferry
