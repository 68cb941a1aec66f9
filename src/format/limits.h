// The limits that the formats share. docs/limits.md lists them all.
#pragma once
#include "core/box.h"
#include "core/error.h"
#include "core/text.h"

namespace tensorferry {

inline constexpr std::int64_t kMaxLeaves = 1 << 20;
inline constexpr std::size_t kMaxPathKeys = 256;
// Half of an OCDBT key, which leaves room for a chunk's position.
inline constexpr std::size_t kMaxTensorNameBytes = 32767;

// A running total with a limit: what is compressed or shares a prefix can spell out far more than its file.
class Quota {
 public:
  // `limit` is `most` in words.
  Quota(std::int64_t most, const char* limit) : left_(most), limit_(limit) {}

  void add(std::uint64_t amount) {
    if (amount > left_) throw invalid("it has more than the limit of {}", limit_);
    left_ -= amount;
  }

 private:
  std::uint64_t left_;
  const char* limit_;
};

[[nodiscard]] inline Quota leaf_quota() { return {kMaxLeaves, "1,048,576 leaves"}; }
[[nodiscard]] inline Quota name_quota() { return {256 * kMiB, "256 MiB of names"}; }

// For a file that is about to be written, since it would be refused when it is read.
inline void require_within(std::int64_t limit, std::string_view name, std::string_view content) {
  if (std::ssize(content) > limit)
    throw invalid("{} would be past the limit of {}", name, format_bytes(limit));
}

}  // namespace tensorferry
