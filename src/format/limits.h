// The limits that the formats share. docs/limits.md lists them all.
#pragma once
#include "core/box.h"
#include "core/error.h"

namespace tensorferry {

inline constexpr std::int64_t kMaxLeaves = 1 << 20;
inline constexpr std::size_t kMaxPathKeys = 256;
// Half of an OCDBT key, which leaves room for a chunk's position.
inline constexpr std::size_t kMaxTensorNameBytes = 32767;

// A running total with a limit: what is compressed or shares a prefix can spell out far more than its file.
class Tally {
 public:
  // `limit` is `most` in words.
  Tally(std::int64_t most, const char* limit) : left_(most), limit_(limit) {}

  void add(std::uint64_t amount) {
    if (amount > left_) throw invalid("it has more than the limit of {}", limit_);
    left_ -= amount;
  }

 private:
  std::uint64_t left_;
  const char* limit_;
};

[[nodiscard]] inline Tally leaf_tally() { return {kMaxLeaves, "1,048,576 leaves"}; }
[[nodiscard]] inline Tally name_tally() { return {256 * kMiB, "256 MiB of names"}; }

}  // namespace tensorferry
