// What the writers of safetensors share: the split into shards, the index and the sidecar.
#pragma once
#include "format/parted_file.h"
#include "format/sidecar.h"

namespace tensorferry::safetensors {

// Splits the leaves into shards, in the order of their names. `bytes_of` says how much a leaf takes there.
// Throws Error for a leaf that the format cannot hold.
[[nodiscard]] std::vector<std::vector<const Leaf*>> assign_shards(
    const Tree& tree, bool one_file, const std::function<std::int64_t(const Leaf&)>& bytes_of);

[[nodiscard]] std::string shard_name(std::size_t index, std::size_t count);

// Orders the tensors of a shard. Those whose size is a multiple of a page come first, and wider types before
// narrower ones, which keeps writes and elements aligned.
[[nodiscard]] inline std::pair<bool, std::int64_t> alignment_rank(DType dtype, std::int64_t bytes) {
  return {bytes % kPageBytes != 0, -size_of(dtype)};
}

// Builds the index and the sidecar from each shard in turn, and its tensors in the order of their data.
class ShardRecords {
 public:
  explicit ShardRecords(Sidecar sidecar) : sidecar_(std::move(sidecar)) {}

  void add_shard(const PartedFile& file, const std::string& head);
  void add_tensor(const std::string& name, const Grid& slabs, std::span<const std::uint32_t> crcs);
  void put(Staging& staging, const std::string& sidecar_name);

 private:
  Sidecar sidecar_;
  std::size_t shards_ = 0;
  std::string shard_;
  std::string weight_map_;
  std::int64_t total_bytes_ = 0;
};

}  // namespace tensorferry::safetensors
