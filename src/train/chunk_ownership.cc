#include <xxhash.h>

#include <algorithm>

#include "core/error.h"
#include "train/sharded_array.h"
#include "view/lower.h"

namespace tensorferry {
namespace {

constexpr std::size_t kHashBytes = 16;

// Returns a hash of the tree's structure, followed by a bit for each chunk that says if this process has it.
std::string holdings(const Tree& tree, const std::string& version) {
  if (tree.empty()) return {};
  std::string structure = version;
  std::string bits;
  std::size_t count = 0;
  for (const Leaf& leaf : tree) {
    structure += fmt::format("\n{} {}", join(leaf.path), kind_name(leaf.kind));
    if (!leaf.tensor) continue;
    const Source& source = source_of(leaf.tensor);
    structure += format_type(source.dtype(), source.grid().shape) + format_shape(source.grid().cell);
    for (std::int64_t chunk = 0, chunks = source.grid().size(); chunk < chunks; ++chunk, ++count) {
      if (count % 8 == 0) bits += '\0';
      if (source.has(chunk)) bits.back() = static_cast<char>(bits.back() | 1 << count % 8);
    }
  }
  return fmt::format("{:0{}x}", XXH3_64bits(structure.data(), structure.size()), kHashBytes) + bits;
}

}  // namespace

orbax::ChunkOwnership assign_chunks(const Tree& tree, const std::string& version, bool is_piece,
                                    const std::set<std::string>& host_local, ProcessGroup& group) {
  const std::vector<std::string> all = group.all_gather([&] { return holdings(tree, version); });
  std::vector<int> present;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (all[rank].empty()) continue;
    present.push_back(rank);
    if (all[rank].compare(0, kHashBytes, all[present.front()], 0, kHashBytes) == 0) continue;
    throw invalid("processes {} and {} do not hold the same step, paths, shapes and shardings",
                  present.front(), rank);
  }
  if (present.empty()) throw invalid("there is nothing to save: the tree has no leaves");

  orbax::ChunkOwnership ownership{group.rank(), group.size(), present.front(),
                                  std::vector<std::vector<bool>>(tree.size())};
  group.run_on_all([&] {
    std::size_t bit = 0;
    std::vector<int> holders;
    for (std::size_t i = 0; i < tree.size(); ++i) {
      if (!tree[i].tensor) continue;
      const bool is_shared =
          tree[i].tensor.bytes() >= kLeastSharedBytes && !host_local.contains(join(tree[i].path));
      const std::size_t turn = is_shared ? i : 0;
      for (std::int64_t left = source_of(tree[i].tensor).grid().size(); left > 0; --left, ++bit) {
        holders.clear();
        std::ranges::copy_if(present, std::back_inserter(holders),
                             [&](int rank) { return (all[rank][kHashBytes + bit / 8] >> bit % 8 & 1) != 0; });
        if (holders.empty() && !is_piece)
          throw damaged("a part of {} is held by no process", printable(tree[i].path));
        ownership.owned[i].push_back(!holders.empty() && holders[turn % holders.size()] == group.rank());
      }
    }
  });
  return ownership;
}

}  // namespace tensorferry
