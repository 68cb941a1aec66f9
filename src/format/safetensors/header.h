// The head of a safetensors file: eight bytes of length, then JSON.
#pragma once
#include <span>
#include <string>
#include <vector>

#include "format/limits.h"

namespace tensorferry::safetensors {

// This is the limit of the reference implementation.
inline constexpr std::int64_t kMaxJsonBytes = 100'000'000;
inline constexpr std::int64_t kLengthBytes = 8;

struct TensorEntry {
  std::string name;
  DType dtype;
  Shape shape;
  std::int64_t offset;  // counted from the end of the head
  std::int64_t length;
};

// Throws Error for a name that is past a limit, or takes the total past one.
class TensorQuota {
 public:
  void add(std::string_view name);

 private:
  Quota leaves_ = leaf_quota();
  Quota names_ = name_quota();
};

// Returns the size of the head, given the first bytes of a file. Throws Error that says what the file is, if
// it is not safetensors.
[[nodiscard]] std::int64_t head_size(std::string_view start, std::int64_t file_size);

// Returns the entries in the order of their data, and checks that the data fills the file. `head` needs spare
// capacity of kReadSlack bytes. `maker` gets the `format` of the metadata.
[[nodiscard]] std::vector<TensorEntry> decode_head(const std::string& head, std::int64_t file_size,
                                                   std::string* maker = nullptr);

// Returns whether `head` has the padding that encode_head() gives it.
[[nodiscard]] bool has_our_padding(std::string_view head);

// Returns a head that is padded so that the data starts on a page. It always has more than 7 bytes of padding
// and the reference implementation never has, which tells our files from those that another tool rewrote.
[[nodiscard]] std::string encode_head(std::span<const TensorEntry> entries);

}  // namespace tensorferry::safetensors
