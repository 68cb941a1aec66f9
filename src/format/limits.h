// The limits that the formats share. docs/limits.md lists them all.
#pragma once
#include "core/box.h"
#include "core/error.h"
#include "core/text.h"

namespace tensorferry {

inline constexpr std::int64_t kMaxLeaves = 1 << 20;
inline constexpr std::size_t kMaxPathKeys = 256;
// This is half of an OCDBT key's limit, which leaves space for a chunk's position.
inline constexpr std::size_t kMaxTensorNameBytes = 32767;

// A running total with a limit. Data that is compressed or shares prefixes can expand to far more than its
// file.
class Quota {
 public:
  // `limit` spells out `most` for the error message.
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

// Throws Error if a file that is about to be written exceeds `limit`, since reading would refuse it.
inline void require_within(std::int64_t limit, std::string_view name, std::string_view content) {
  if (std::ssize(content) > limit)
    throw invalid("{} would be past the limit of {}", name, format_bytes(limit));
}

}  // namespace tensorferry
