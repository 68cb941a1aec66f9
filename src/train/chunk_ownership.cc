#include "train/chunk_ownership.h"

#include <xxhash.h>

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "core/error.h"
#include "core/parallel.h"
#include "train/messages.h"
#include "view/lower.h"
#include "view/views.h"

namespace tensorferry {
namespace {

using ArrayScope = ShardedArraySource::Scope;

// The first process sends the others this many bytes of its own arrays, for their local pieces.
constexpr std::int64_t kMostValueBytes = 16 * kKiB;

// The bytes of leaves, by their index.
using Values = std::map<std::size_t, Binary>;
// A tree's structure, the sum of the hashes of the global chunks that the process owns, its index in JAX, and
// the digests of its own arrays, with the values of the small ones.
using ShardOffer =
    std::tuple<std::uint64_t, std::uint64_t, int, std::map<std::size_t, std::uint64_t>, Values>;
// For each leaf that belongs to single processes, this has its writer's rank and digest.
using LocalWriters = std::map<std::size_t, std::pair<int, std::uint64_t>>;

// The first and the end of each run of consecutive numbers.
using Runs = std::vector<std::pair<std::int64_t, std::int64_t>>;
// The number and the size of each leaf's chunks.
using ChunkSizes = std::vector<std::pair<std::int64_t, std::int64_t>>;
// A tree's structure or 0 if there is none, its chunks, those held, and whether and which are wanted.
using PieceOffer = std::tuple<std::uint64_t, ChunkSizes, Runs, bool, Runs>;

std::uint64_t hash_of(std::int64_t number) { return XXH3_64bits(&number, sizeof number); }

std::int64_t chunks_in(const Leaf& leaf) { return leaf.tensor ? source_of(leaf.tensor).grid().size() : 0; }

std::uint64_t structure_of(const Tree& tree, std::string text) {
  for (const Leaf& leaf : tree) {
    text += fmt::format("\n{} {}", join(leaf.path), kind_name(leaf.kind));
    if (!leaf.tensor) continue;
    const Source& source = source_of(leaf.tensor);
    text += format_type(source.dtype(), source.grid().shape) + format_shape(source.grid().cell);
  }
  return XXH3_64bits(text.data(), text.size()) | 1;
}

Error different_trees(std::size_t first, std::size_t other) {
  return invalid("processes {} and {} do not hold the same step, paths, shapes and shardings", first, other);
}

const ShardedArraySource* global_array_of(const Leaf& leaf) {
  const ShardedArraySource* array = sharded_array_of(leaf);
  return array != nullptr && array->scope() == ArrayScope::kGlobal ? array : nullptr;
}

// The chunks that the same replicas hold, in one line. Each replica takes an equal stretch of it.
struct ChunkLine {
  std::int64_t length = 0;
  std::int64_t dealt = 0;

  // Returns which of `replicas` takes the next chunk.
  std::int64_t deal(std::int64_t size, std::int64_t replicas) {
    dealt += size;
    return (dealt - (size + 1) / 2) * replicas / length;
  }
};

std::uint64_t digest_of(const ShardedArraySource& array, int threads) {
  std::atomic<std::uint64_t> sum = 0;
  parallel_for(array.grid().size(), threads, [&](std::size_t i) {
    const auto chunk = static_cast<std::int64_t>(i);
    std::vector<std::byte> bytes(volume(array.grid().box(chunk).shape) * size_of(array.dtype()));
    array.fetch(chunk, bytes.data());
    sum += XXH3_64bits_withSeed(bytes.data(), bytes.size(), i);
  });
  return sum;
}

void extend(Runs& runs, std::int64_t number) {
  if (runs.empty() || runs.back().second != number) runs.emplace_back(number, number);
  ++runs.back().second;
}

void for_each_in(const Runs& runs, const std::function<void(std::int64_t)>& visit) {
  for (const auto& [first, end] : runs) {
    for (std::int64_t number = first; number < end; ++number) visit(number);
  }
}

PieceOffer offer_of_piece(const Tree& tree, const std::string& version,
                          const std::optional<ChunkSet>& wanted) {
  Runs held;
  Runs asked;
  ChunkSizes sizes;
  std::int64_t number = 0;
  for (const Leaf& leaf : tree) {
    if (!leaf.tensor) continue;
    const Source& source = source_of(leaf.tensor);
    sizes.emplace_back(chunks_in(leaf), std::max<std::int64_t>(source.chunk_bytes(), 1));
    for (std::int64_t chunk = 0; chunk < sizes.back().first; ++chunk, ++number) {
      if (source.has(chunk)) extend(held, number);
    }
  }
  for (const std::int64_t chunk : wanted.value_or(ChunkSet())) extend(asked, chunk);
  return {tree.empty() ? 0 : structure_of(tree, version), sizes, held, wanted.has_value(), asked};
}

// Deals out the chunks of pieces. The common verdict is the first rank that has a piece, and the first chunk
// that none has, or -1.
class PieceDealer {
 public:
  explicit PieceDealer(const std::vector<std::string>& offers) {
    std::uint64_t structure = 0;
    std::optional<Runs> wanted;
    for (int rank = 0; rank < std::ssize(offers); ++rank) {
      auto [own_structure, sizes, held, asks, asked] = unpack<PieceOffer>(offers[rank]);
      if (asks) append(wanted ? *wanted : wanted.emplace(), std::move(asked));
      if (own_structure == 0) continue;
      if (structure == 0) {
        structure = own_structure;
        first_ = rank;
        for (const auto& [count, bytes] : sizes) chunks_.resize(chunks_.size() + count, {.bytes = bytes});
      }
      if (own_structure != structure) throw different_trees(first_, rank);
      replicas_[std::move(held)].push_back(rank);
    }
    if (structure == 0) throw invalid("there is nothing to save: the tree has no leaves");
    if (!wanted) wanted = {{0, std::ssize(chunks_)}};
    for_each_in(*wanted, [&](std::int64_t number) { chunks_.at(number).is_wanted = true; });
  }

  ProcessGroup::Verdict deal() {
    for (const auto& [held, ranks] : replicas_) {
      for_each_in(held, [&, &ranks = ranks](std::int64_t number) {
        chunks_[number].holders += hash_of(ranks.front());
        chunks_[number].turn += static_cast<int>(ranks.size());
      });
    }
    if (const auto lost = std::ranges::find(chunks_, 0, &Chunk::turn); lost != chunks_.end())
      return {pack(std::pair(first_, lost - chunks_.begin()))};
    std::unordered_map<std::uint64_t, ChunkLine> lines;
    for (const Chunk& chunk : chunks_) lines[chunk.holders].length += chunk.is_wanted ? chunk.bytes : 0;
    for (Chunk& chunk : chunks_)
      chunk.turn =
          chunk.is_wanted ? static_cast<int>(lines[chunk.holders].deal(chunk.bytes, chunk.turn)) : -1;
    std::map<int, Runs> shares;
    for (const auto& [held, ranks] : replicas_) {
      for_each_in(held, [&, &ranks = ranks](std::int64_t number) {
        int& turn = chunks_[number].turn;
        if (turn >= 0 && turn < std::ssize(ranks)) extend(shares[ranks[turn]], number);
        turn -= static_cast<int>(ranks.size());
      });
    }
    ProcessGroup::Verdict verdict{pack(std::pair(first_, -1))};
    for (const auto& [rank, share] : shares) verdict.own[rank] = pack(share);
    return verdict;
  }

 private:
  struct Chunk {
    std::int64_t bytes = 0;
    std::uint64_t holders = 0;  // the same for chunks that the same processes hold
    int turn = 0;               // first their number, and then the place of the writer among them
    bool is_wanted = false;
  };

  int first_ = 0;
  std::vector<Chunk> chunks_;
  std::map<Runs, std::vector<int>> replicas_;  // the ranks that hold each set of chunks
};

}  // namespace

ShardOwners::ShardOwners(Tree& tree, const ProcessGroup& group, int process_index, bool is_piece)
    : tree_(tree),
      rank_(group.rank()),
      size_(group.size()),
      process_index_(process_index),
      is_piece_(is_piece) {}

std::uint64_t ShardOwners::claim_global_chunks() {
  std::map<int, ChunkLine> lines;
  for (const Leaf& leaf : tree_) {
    const ShardedArraySource* array = global_array_of(leaf);
    if (array == nullptr) continue;
    const std::int64_t tiles = Grid{array->shard_grid().cell, array->grid().cell}.size();
    for (const auto& [number, shard] : array->shards())
      lines[shard.replicas.group].length += tiles * array->chunk_bytes();
  }
  std::uint64_t sum = 0;
  std::int64_t first_chunk = 0;
  for (const Leaf& leaf : tree_) {
    std::vector<bool>& owned = owned_.emplace_back(chunks_in(leaf));
    if (const ShardedArraySource* array = global_array_of(leaf)) {
      for (const auto& [number, shard] : array->shards()) {
        const Replicas& replicas = shard.replicas;
        ChunkLine& line = lines[replicas.group];
        for_each_cell(array->grid(), array->shard_grid().box(number), [&](std::int64_t chunk) {
          const bool is_own = line.deal(array->chunk_bytes(), replicas.count) == replicas.turn;
          owned[chunk] = is_own || is_piece_;
          if (is_own) sum += hash_of(first_chunk + chunk);
        });
      }
    }
    first_chunk += std::ssize(owned);
  }
  return sum;
}

std::string ShardOwners::offer(const Resources& resources) {
  const std::uint64_t sum = claim_global_chunks();
  const Budget budget = budget_of(resources);
  std::optional<HostCopies> copies;
  Values values;
  std::int64_t value_bytes = 0;
  for (std::size_t i = 0; i < tree_.size(); ++i) {
    if (!tree_[i].tensor || global_array_of(tree_[i]) != nullptr) continue;
    const ShardedArraySource* array = sharded_array_of(tree_[i]);
    if (array != nullptr && array->shards().empty()) continue;
    // A process on its own has nothing to agree on, and its tree may have very many leaves.
    if (size_ == 1) {
      owned_[i].flip();
      continue;
    }
    const bool is_compared = array != nullptr && (is_piece_ || array->scope() == ArrayScope::kDevice);
    if (is_compared && !copies) copies.emplace(tree_, budget);
    digests_[i] = is_compared ? digest_of(*array, budget.threads) : 0;
    const std::int64_t bytes = tree_[i].tensor.bytes();
    // Only the first process's values are ever used.
    if (!is_compared || !is_piece_ || process_index_ != 0 || array->grid().size() > 1 ||
        value_bytes + bytes > kMostValueBytes)
      continue;
    value_bytes += bytes;
    std::string& value = values[i].bytes = std::string(bytes, '\0');
    array->fetch(0, std::as_writable_bytes(std::span(value)).data());
  }
  return pack(ShardOffer(size_ > 1 ? structure_of(tree_, "") : 0, sum, process_index_, digests_, values));
}

std::string ShardOwners::settle(const std::vector<std::string>& offers) const {
  if (tree_.empty()) throw invalid("there is nothing to save: the tree has no leaves");
  const std::vector<ShardOffer> all = mapped(offers, unpack<ShardOffer>);
  std::vector<int> ranks(all.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return std::get<2>(all[rank]); });
  std::uint64_t unclaimed = 0;
  LocalWriters writers;
  for (const int rank : ranks) {
    const auto& [structure, sum, process_index, digests, values] = all[rank];
    if (structure != std::get<0>(all.front())) throw different_trees(0, rank);
    unclaimed -= sum;
    for (const auto& [leaf, digest] : digests) {
      const auto& [first, first_digest] = writers.try_emplace(leaf, rank, digest).first->second;
      const ShardedArraySource* array = sharded_array_of(tree_[leaf]);
      if (digest == first_digest || array == nullptr || array->scope() != ArrayScope::kDevice) continue;
      throw advise(invalid("{} differs between processes {} and {}, and a checkpoint has one value for it",
                           printable(tree_[leaf].path), std::get<2>(all[first]), process_index),
                   "it is an array on each process's own devices, and not one global array.",
                   "make it global with jax.make_array_from_process_local_data, or pass it as a NumPy array "
                   "to save only the first process's");
    }
  }
  std::int64_t number = 0;
  for (std::size_t i = 0; i < tree_.size(); ++i) {
    const bool is_global = global_array_of(tree_[i]) != nullptr;
    if (!is_global && !owned_[i].empty() && !owned_[i].front() && !writers.contains(i))
      throw invalid("{} is on the devices of none of the processes that save", printable(tree_[i].path));
    const std::int64_t end = number + std::ssize(owned_[i]);
    for (; is_global && number < end; ++number) unclaimed += hash_of(number);
    number = end;
  }
  if (unclaimed != 0) {
    throw advise(invalid("the processes' shards do not add up to the arrays"),
                 "they give an array different shardings, or a process that has a part of it does not save.");
  }
  return pack(std::pair(writers, std::get<Values>(all[ranks.front()])));
}

orbax::ChunkOwnership ShardOwners::accept(const std::string& verdict) {
  const auto [writers, values] = unpack<std::pair<LocalWriters, Values>>(verdict);
  for (const auto& [leaf, digest] : digests_) {
    // All tiers hold one value, so a piece takes the first process's, or leaves a large array out.
    const bool writes = is_piece_ ? writers.at(leaf).second == digest : writers.at(leaf).first == rank_;
    Tensor& tensor = tree_[leaf].tensor;
    const bool is_replaced = !writes && values.contains(leaf);
    if (is_replaced)
      tensor = literal(tensor.dtype(), tensor.shape(), std::as_bytes(std::span(values.at(leaf).bytes)));
    owned_[leaf].assign(owned_[leaf].size(), writes || is_replaced);
  }
  return {is_piece_ ? 0 : rank_, is_piece_ ? 1 : size_, 0, std::move(owned_)};
}

orbax::ChunkOwnership owners_of_pieces(const Tree& tree, const std::string& version,
                                       const std::optional<ChunkSet>& wanted, ProcessGroup& group) {
  const ProcessGroup::Reply reply =
      group.decide([&] { return pack(offer_of_piece(tree, version, wanted)); },
                   [](const std::vector<std::string>& offers) { return PieceDealer(offers).deal(); });
  const auto [leader, lost] = unpack<std::pair<int, std::int64_t>>(reply.common);
  std::vector<std::int64_t> ends;
  for (const Leaf& leaf : tree) ends.push_back((ends.empty() ? 0 : ends.back()) + chunks_in(leaf));
  const auto leaf_of = [&](std::int64_t chunk) {
    return std::ranges::upper_bound(ends, chunk) - ends.begin();
  };
  if (lost >= 0) {
    throw damaged("a part of {} is held by no process",
                  tree.empty() ? "an array" : printable(tree[leaf_of(lost)].path));
  }
  orbax::ChunkOwnership ownership{group.rank(), group.size(), leader};
  for (const Leaf& leaf : tree) ownership.owned.emplace_back(chunks_in(leaf));
  for_each_in(reply.own.empty() ? Runs() : unpack<Runs>(reply.own), [&](std::int64_t chunk) {
    std::vector<bool>& owned = ownership.owned[leaf_of(chunk)];
    owned[chunk - ends[leaf_of(chunk)] + std::ssize(owned)] = true;
  });
  return ownership;
}

}  // namespace tensorferry
