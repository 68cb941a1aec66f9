#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "engine/run.h"
#include "engine/slab_sink.h"
#include "lora/adapter.h"
#include "maxtext/paths.h"
#include "view/views.h"

namespace tensorferry::lora {
namespace {

constexpr std::int64_t kMostSummedBytes = kGiB;

// Sums as tensorferry/_fingerprint.py does: each value counts as bfloat16, regardless of its position.
class SumSink final : public SlabSink {
 public:
  SumSink(std::vector<Tensor> tensors, std::vector<std::string> kinds)
      : SlabSink(std::move(tensors), 1), kinds_(std::move(kinds)) {}

  [[nodiscard]] const std::map<std::string, std::uint32_t>& sums() const { return sums_; }

  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    const Segment segment = unit(number).segments.front();
    const Bytes bytes = data_of(segment, buffer);
    std::uint32_t sum = 0;
    for (std::size_t i = 0; i < bytes.size(); i += 2) {
      std::uint16_t bits = 0;
      std::memcpy(&bits, &bytes[i], 2);
      const std::uint32_t mixed = bits * 0x9E3779B1U;
      sum += (mixed ^ mixed >> 15) * 0x85EBCA6BU;
    }
    const std::scoped_lock lock(mutex_);
    sums_[kinds_[segment.tensor]] += sum;
    return {};
  }

 private:
  std::vector<std::string> kinds_;  // one for each tensor
  std::mutex mutex_;
  std::map<std::string, std::uint32_t> sums_;
};

// `bytes` has the size of each kind.
std::set<std::string> kinds_to_read(const std::map<std::string, std::int64_t>& bytes, const Value& sums,
                                    const std::set<std::string>& adapted) {
  // A vision tower or a prediction head that only one side has adds to the same kinds as the layers.
  const auto is_on_one_side = [&](const auto& kind) {
    return kind.first.ends_with("/kernel") && bytes.contains(kind.first) == sums[kind.first].is_null();
  };
  if (std::ranges::any_of(sums.map(), is_on_one_side) || std::ranges::any_of(bytes, is_on_one_side))
    return {"decoder_norm/scale"};
  std::set<std::string> kinds;
  std::pair<std::int64_t, std::string> smallest{kMostSummedBytes, ""};
  for (const auto& [kind, size] : bytes) {
    if (kind.ends_with("/scale")) kinds.insert(kind);
    // Converters differ in how they round the scale that some families have in their queries.
    if (adapted.contains(kind) && kind.ends_with("/kernel") && kind != "query/kernel")
      smallest = std::min(smallest, {size, kind});
  }
  kinds.insert(smallest.second);
  return kinds;
}

}  // namespace

std::vector<std::string> differing_kinds(const Tree& weights, const Value& sums,
                                         const std::set<std::string>& adapted, Resources resources) {
  std::map<std::string, std::int64_t> bytes;
  for (const Leaf& leaf : weights) bytes[weight_kind(leaf.path)] += leaf.tensor.bytes();
  const std::set<std::string> wanted = kinds_to_read(bytes, sums, adapted);
  std::vector<Tensor> tensors;
  std::vector<std::string> kinds;
  for (const Leaf& leaf : weights) {
    std::string kind = weight_kind(leaf.path);
    if (!wanted.contains(kind) || sums[kind].is_null() || !is_wide_float(leaf.tensor.dtype())) continue;
    tensors.push_back(cast(leaf.tensor, DType::kBfloat16));
    kinds.push_back(std::move(kind));
  }
  SumSink sink(std::move(tensors), std::move(kinds));
  resources.progress = {};
  run(sink, make_plan(sink, resources), resources);
  std::vector<std::string> differing;
  for (const auto& [kind, sum] : sink.sums()) {
    if (sums[kind] != Value(fmt::format("{:08x}", sum))) differing.push_back(kind);
  }
  return differing;
}

}  // namespace tensorferry::lora
