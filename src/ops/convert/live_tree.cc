#include "ops/convert/live_tree.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "core/error.h"
#include "format/orbax/step.h"
#include "maxtext/layers.h"
#include "store/local_store.h"
#include "train/chunk_ownership.h"
#include "train/messages.h"
#include "view/lower.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// Errors and reports show this in the place of a path.
constexpr const char* kLivePath = "the tree in memory";

// Blocks take a quarter of the budget. Each thread reads one, and these are the others.
constexpr int kBlockShare = 4;
constexpr int kCachedBlocks = 8;
constexpr int kBlocksInTransit = 6;
// A device needs room for a few blocks too, and larger ones would be no faster.
constexpr std::int64_t kMostBlockBytes = 32 * kMiB;
constexpr std::int64_t kLeastBlockBytes = 256 * kKiB;

class HostBoxReader final : public ChunkReader {
 public:
  explicit HostBoxReader(HostBox box) : box_(std::move(box)) {}

  void read(std::int64_t offset, MutableBytes out) override {
    std::memcpy(out.data(), box_.data + offset, out.size());
  }

 private:
  HostBox box_;
};

// An array whose chunks are in host memory, or can be brought there.
class LiveSource final : public Source {
 public:
  using Fetch = std::function<HostBox(std::int64_t chunk)>;

  LiveSource(const Source& array, Grid grid, Access access, Fetch fetch)
      : Source(array.name(), array.dtype(), std::move(grid), access), fetch_(std::move(fetch)) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    return std::make_unique<HostBoxReader>(fetch_(chunk));
  }

 private:
  Fetch fetch_;
};

// Returns, for each leaf, the shape of one layer's part of it. That is all of a leaf which stacks no layers.
std::vector<Shape> shapes_of_one_layer(Tree tree) {
  std::vector<Shape> shapes(tree.size());
  std::unordered_map<const Source*, Shape*> by_source;
  for (std::size_t i = 0; i < tree.size(); ++i) {
    if (!tree[i].tensor) continue;
    shapes[i] = tree[i].tensor.shape();
    tree[i].tensor = zeros(tree[i].tensor.dtype(), shapes[i]);
    by_source[&source_of(tree[i].tensor)] = &shapes[i];
  }
  for (const Leaf& leaf : probe([&] { return flatten_layers(tree, std::nullopt).tree; })) {
    if (!leaf.tensor || leaf.tensor.bytes() == 0) continue;
    Transfers transfers;
    lower(leaf.tensor, whole(leaf.tensor.shape()), leaf.tensor.shape(), 0, transfers);
    *by_source.at(transfers.front().source) = transfers.front().walk.hull().shape;
  }
  return shapes;
}

// An output tensor is made of one layer, or one expert, so a block spans no more than that unless the array
// is small. Within a matrix it is about square, which suits a transposed reading as well as a plain one.
Grid blocks_of(const Source& array, const Shape& layer, std::int64_t most_bytes) {
  const Shape& shape = array.grid().shape;
  const std::int64_t size = size_of(array.dtype());
  if (volume(shape) * size <= most_bytes / kCachedBlocks) return one_cell(shape);
  Shape block = layer;
  const bool stacks_matrices = block.size() > 2 && block.back() * block.end()[-2] * size >= kLeastBlockBytes;
  while (volume(block) * size > most_bytes) {
    std::int64_t& length = stacks_matrices && block[0] > 1 ? block[0] : *std::ranges::max_element(block);
    length = ceil_div(length, 2);
  }
  return {shape, block};
}

}  // namespace

LiveTree::Terms LiveTree::agree_on_terms(Tree& tree, const TreeHolders& holders, const Resources& resources) {
  using Offer = std::tuple<int, std::int64_t, Binary>;
  ProcessGroup& group = *holders.group;
  ShardOwners owners(tree, group, holders.process_index, /*is_piece=*/false);
  const auto offer = [&] {
    const Budget budget = budget_of(resources);
    const std::int64_t share =
        budget.memory_bytes / kBlockShare / (budget.threads + kCachedBlocks + kBlocksInTransit);
    return pack(Offer(holders.process_index, std::clamp(share, kLeastBlockBytes, kMostBlockBytes),
                      {owners.offer(resources)}));
  };
  const auto judge = [&](const std::vector<std::string>& messages) {
    Terms terms{0, kMostBlockBytes};
    std::vector<std::string> shards;
    for (const std::string& message : messages) {
      auto [process_index, block_bytes, own_shards] = unpack<Offer>(message);
      if (process_index == 0) terms.first_rank = static_cast<int>(shards.size());
      terms.block_bytes = std::min(terms.block_bytes, block_bytes);
      shards.push_back(std::move(own_shards.bytes));
    }
    std::ignore = owners.settle(shards);  // This makes the checks of a save.
    return ProcessGroup::Verdict{pack(std::pair(terms.first_rank, terms.block_bytes))};
  };
  const auto [first_rank, block_bytes] =
      unpack<std::pair<int, std::int64_t>>(group.decide(offer, judge).common);
  return {first_rank, block_bytes};
}

LiveTree::LiveTree(Tree tree, const std::string& metadata, TreeHolders holders, const Resources& resources)
    : holders_(std::move(holders)),
      terms_(agree_on_terms(tree, holders_, resources)),
      server_(holders_, kCachedBlocks * terms_.block_bytes) {
  const std::vector<Shape> layers = shapes_of_one_layer(tree);
  for (std::size_t i = 0; i < tree.size(); ++i) {
    const ShardedArraySource* array = sharded_array_of(tree[i]);
    if (array == nullptr) continue;
    const Grid blocks = blocks_of(*array, layers[i], terms_.block_bytes);
    // Other processes may ask for its blocks, even if this one does not.
    const std::size_t number = server_.add(tree[i].tensor, blocks);
    if (server_.holds(*array, whole(blocks.shape)) && !array->shards().begin()->second.start_copy) {
      tree[i].tensor = stored(std::make_shared<LiveSource>(
          *array, array->shard_grid(), Source::Access::kRandom,
          [array](std::int64_t shard) { return array->shards().at(shard).in_memory; }));
      continue;
    }
    fetches_blocks_ = true;
    tree[i].tensor = stored(std::make_shared<LiveSource>(
        *array, blocks, Source::Access::kChecksummed,
        [this, number](std::int64_t block) { return server_.get(number, block); }));
  }
  checkpoint_.format = Checkpoint::Format::kOrbax;
  // Without a store it would be taken for a placeholder that has no values.
  checkpoint_.location = {local_store(), kLivePath};
  checkpoint_.step_content.metadata = orbax::with_layout(metadata, layout_of(tree));
  checkpoint_.tree = std::move(tree);
}

Resources LiveTree::for_engine(Resources resources) const {
  const std::int64_t memory = budget_of(resources).memory_bytes;
  if (fetches_blocks_) resources.memory = memory - memory / kBlockShare;
  return resources;
}

std::string LiveTree::run_in_first(const std::function<std::string()>& job) {
  std::string result;
  run([&] {
    if (holders_.process_index == 0) result = job();
  });
  const auto announce = [&](std::vector<std::string>& /*none*/) { return ProcessGroup::Verdict{result}; };
  return holders_.group->decide([] { return std::string(); }, announce, terms_.first_rank).common;
}

void LiveTree::require_agreement(const std::string& value, std::string_view what) const {
  holders_.group->decide([&] { return value; },
                         [&](std::vector<std::string>& values) {
                           const auto odd = std::ranges::adjacent_find(values, std::not_equal_to<>());
                           if (odd == values.end()) return ProcessGroup::Verdict();
                           const auto rank = odd - values.begin();
                           throw advise(invalid("processes {} and {} differ in {}", rank, rank + 1, what), {},
                                        "make the call with the same arguments and files in every process");
                         });
}

}  // namespace tensorferry
