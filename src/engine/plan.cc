#include "engine/plan.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

#include "core/error.h"
#include "core/text.h"
#include "engine/concurrency.h"
#include "store/store.h"

namespace tensorferry {
namespace {

// Decoding this many times costs about as much as writing a scratch file and reading it back.
constexpr double kMostDecodes = 3;
// The scratch files of an array up to this size stay in the page cache, and cost less than a second decoding.
constexpr std::int64_t kCachedArrayBytes = kGiB;
constexpr double kMostDecodesIfCached = 1.5;
constexpr double kMostChecksummedReads = 16;
constexpr double kMostDownloads = 2;
// Through scratch an array comes in one long request, where batches that cannot hold its rows make many short
// ones.
constexpr double kMostDownloadsIfCached = 1.25;

// This holds a long range for each of the most connections.
constexpr std::int64_t kMostDownloadBytes = 8 * kGiB;
// The arena has space for this many more units if the source is remote, since its data arrives in many
// places.
constexpr int kRemoteUnits = 32;
constexpr std::int64_t kUsualUnitBytes = 8 * kMiB;

// Bounds the size of the plan itself. It is enough for 100 TB.
constexpr std::int64_t kMaxUnits = 1 << 25;

double most_passes(const Source& source) {
  const bool is_cached = volume(source.grid().shape) * size_of(source.dtype()) <= kCachedArrayBytes;
  if (source.is_remote()) return is_cached ? kMostDownloadsIfCached : kMostDownloads;
  if (source.access() != Source::Access::kCompressed) return kMostChecksummedReads;
  return is_cached ? kMostDecodesIfCached : kMostDecodes;
}

// Returns the most writes in flight. Those beyond the sink's own number are paid for out of `budget`.
int reserve_writers(const Sink& sink, Budget& budget) {
  if (!sink.is_remote() || sink.is_ordered()) return sink.writers();
  const std::int64_t affordable =
      std::min<std::int64_t>(budget.buffer_bytes / (2 * kUsualUnitBytes), kMostRequests);
  const int writers = std::max(sink.writers(), static_cast<int>(affordable));
  budget.buffer_bytes -= (writers - sink.writers()) * kConnectionBytes;
  return writers;
}

bool reads_remote(const Sink& sink) {
  return std::ranges::any_of(sink.tensors(), [](const Tensor& tensor) {
    return std::ranges::any_of(sources_of(tensor), &Source::is_remote);
  });
}

// Returns what a sink with buffers of its own gets before any batch is made, or any memory goes to downloads.
std::int64_t reserve_for_sink(const Sink& sink, bool has_downloads, Budget& budget) {
  const Sink::MemoryNeed need = sink.own_memory(kMaxTensorBytes);
  const std::int64_t bytes = std::clamp(budget.buffer_bytes / (has_downloads ? 3 : 4), need.least, need.most);
  budget.buffer_bytes = std::max<std::int64_t>(budget.buffer_bytes - bytes, 0);
  return bytes;
}

// In the end such a sink gets all that the arena can spare, less a share for its connections.
void share_with_sink(const Sink& sink, std::int64_t largest_batch, std::int64_t all_batches, Plan& plan) {
  const Sink::MemoryNeed need = sink.own_memory(all_batches);
  const std::int64_t shared = plan.budget.buffer_bytes + plan.sink_bytes;
  const std::int64_t fair = std::max({2 * largest_batch, shared / 4, shared - need.most});
  if (need.most > 0) plan.arena_bytes = std::min(plan.arena_bytes, fair);
  plan.sink_bytes = std::clamp((shared - plan.arena_bytes) / 64 * 63, need.least, need.most);
}

// Links units to their shared reads. A shared read is a chunk and a read key, so one read serves all its
// units. All links to one shared read are adjacent.
class Graph {
 public:
  struct Link {
    std::uint32_t source;
    std::uint32_t unit;
    std::int64_t chunk;
    std::int64_t read_key;

    [[nodiscard]] auto key() const { return std::tuple(source, chunk, read_key); }
  };

  Graph(const Sink& sink, const Spilled& spilled) {
    std::unordered_map<const Source*, std::uint32_t> numbers;
    Transfers transfers;
    for (std::uint32_t number = 0; number < sink.unit_count(); ++number) {
      const Unit unit = sink.unit(number);
      footprints.push_back(footprint_of(unit));
      payload += payload_of(sink, unit);
      first_link.push_back(links.size());
      for (const ChunkRead& chunk_read : reads_of(sink, unit, spilled, transfers)) {
        if (!chunk_read.read_key && !spilled.contains(chunk_read.source)) continue;
        const auto [known, is_new] = numbers.try_emplace(chunk_read.source, sources.size());
        if (is_new) sources.push_back(chunk_read.source);
        // A spilled chunk is linked even for a read of its own, so that its last use is known.
        links.push_back({known->second, number, chunk_read.chunk,
                         chunk_read.read_key.value_or(-1 - std::int64_t{number})});
      }
    }
    first_link.push_back(links.size());
    std::ranges::sort(links, {}, [](const Link& link) { return std::pair(link.key(), link.unit); });
    shared_reads_of_units.resize(links.size());
    std::vector<std::uint32_t> next = first_link;
    for (std::uint32_t i = 0, start = 0; i < links.size(); ++i) {
      if (links[i].key() != links[start].key()) start = i;
      shared_reads_of_units[next[links[i].unit]++] = start;
    }
  }

  // Returns the shared reads of `unit`, each as the index of the first link to it.
  [[nodiscard]] std::span<const std::uint32_t> shared_reads_of(std::uint32_t unit) const {
    return std::span(shared_reads_of_units)
        .subspan(first_link[unit], first_link[unit + 1] - first_link[unit]);
  }

  std::vector<const Source*> sources;
  std::vector<std::int64_t> footprints;
  std::vector<Link> links;
  std::int64_t payload = 0;

 private:
  std::vector<std::uint32_t> first_link;
  std::vector<std::uint32_t> shared_reads_of_units;
};

// Grows each batch from the first unit that is in no batch yet, through the reads that its units share.
class Batcher {
 public:
  Batcher(const Graph& graph, bool in_order, Plan& plan)
      : graph_(graph),
        in_order_(in_order),
        plan_(plan),
        taken_(graph.footprints.size()),
        visited_by_(graph.links.size(), kNone),
        resume_at_(graph.links.size()),
        reads_(graph.sources.size()) {
    std::iota(resume_at_.begin(), resume_at_.end(), 0);
    plan.order.clear();
    plan.batches.clear();
    for (std::uint32_t seed = 0; seed < taken_.size(); ++seed) {
      if (!taken_[seed]) grow(seed);
    }
  }

  // Returns how many times, on average, the linked chunks of `source` are read.
  [[nodiscard]] double passes(std::size_t source) const {
    return static_cast<double>(reads_[source].all) / static_cast<double>(reads_[source].distinct);
  }

 private:
  static constexpr std::uint32_t kNone = ~0U;

  struct Reads {
    std::int64_t all = 0;
    std::int64_t distinct = 0;
  };

  void grow(std::uint32_t seed) {
    Batch& batch = plan_.batches.emplace_back(Batch{plan_.order.size(), 0, 0});
    take(seed, kMaxUnitBytes, batch);
    for (std::size_t i = batch.first; i < plan_.order.size(); ++i) {
      for (const std::uint32_t read_key : graph_.shared_reads_of(plan_.order[i])) {
        if (visited_by_[read_key] == seed) continue;
        Reads& reads = reads_[graph_.links[read_key].source];
        reads.distinct += std::exchange(visited_by_[read_key], seed) == kNone ? 1 : 0;
        ++reads.all;
        take_sharers(read_key, batch);
      }
    }
  }

  void take_sharers(std::uint32_t read_key, Batch& batch) {
    const auto& links = graph_.links;
    // Saving a pass is worth all the memory. Longer reads are worth only half, so that batches can overlap.
    const bool saves_pass = is_read_whole(graph_.sources[links[read_key].source], plan_.spilled);
    const std::int64_t limit = plan_.budget.buffer_bytes / (saves_pass ? 1 : 2);
    for (std::uint32_t& i = resume_at_[read_key]; i < links.size() && links[i].key() == links[read_key].key();
         ++i) {
      while (!taken_[links[i].unit]) {
        if (!take(in_order_ ? plan_.order.back() + 1 : links[i].unit, limit, batch)) return;
      }
    }
  }

  bool take(std::uint32_t unit, std::int64_t limit, Batch& batch) {
    if (batch.count > 0 && batch.bytes + graph_.footprints[unit] > limit) return false;
    taken_[unit] = true;
    plan_.order.push_back(unit);
    ++batch.count;
    batch.bytes += graph_.footprints[unit];
    return true;
  }

  const Graph& graph_;
  bool in_order_;
  Plan& plan_;
  std::vector<bool> taken_;
  std::vector<std::uint32_t> visited_by_;
  std::vector<std::uint32_t> resume_at_;
  std::vector<Reads> reads_;
};

// Runs the batches of one spilled chunk together, so that few are in the scratch folder at once.
void schedule_spills(const Graph& graph, bool in_order, Plan& plan) {
  using Chunk = std::pair<std::uint32_t, std::int64_t>;
  const auto for_each_spilled = [&](const Batch& batch, const auto& visit) {
    for (const std::uint32_t unit : plan.units_of(batch)) {
      for (const std::uint32_t read_key : graph.shared_reads_of(unit)) {
        const Graph::Link& link = graph.links[read_key];
        if (plan.spilled.contains(graph.sources[link.source])) visit(Chunk(link.source, link.chunk));
      }
    }
  };
  std::multimap<Chunk, Batch> sorted;
  for (const Batch& batch : plan.batches) {
    Chunk least(~0U, 0);
    if (!in_order) for_each_spilled(batch, [&](const Chunk& chunk) { least = std::min(least, chunk); });
    sorted.emplace(least, batch);
  }
  std::ranges::transform(sorted, plan.batches.begin(), [](const auto& entry) { return entry.second; });

  std::map<Chunk, std::pair<std::size_t, std::size_t>> lives;
  for (std::size_t i = 0; i < plan.batches.size(); ++i) {
    for_each_spilled(plan.batches[i],
                     [&](const Chunk& chunk) { lives.try_emplace(chunk, i, i).first->second.second = i; });
  }
  // A chunk may still be read while the batch after its last one starts.
  std::vector<std::int64_t> held(plan.batches.size() + 2);
  for (const auto& [chunk, life] : lives) {
    const Source* source = graph.sources[chunk.first];
    plan.batches[life.second].last_uses.emplace_back(source, chunk.second);
    held[life.first] += source->chunk_bytes();
    held[life.second + 2] -= source->chunk_bytes();
  }
  std::partial_sum(held.begin(), held.end(), held.begin());
  plan.scratch_bytes = std::ranges::max(held);
}

// Returns false if it found arrays to spill, and so has to be called again.
bool try_batches(const Sink& sink, Plan& plan) {
  const Graph graph(sink, plan.spilled);
  const Batcher batcher(graph, sink.is_ordered(), plan);
  const std::size_t spilled_before = plan.spilled.size();
  plan.bytes = graph.payload;
  plan.detours.clear();
  for (std::size_t i = 0; i < graph.sources.size(); ++i) {
    const Source* source = graph.sources[i];
    const double passes = batcher.passes(i);
    if (plan.spilled.contains(source)) plan.detours.push_back({source->name(), 1, true});
    // A disk gives a batch just the rows that it wants. A request brings the gaps between them too.
    if (!is_read_whole(source, plan.spilled) && !is_downloaded(source, plan.spilled)) continue;
    if (passes < 1.05) continue;
    // Reading a small array again costs too little to matter. Over a network, a model's many layers add up.
    const auto bytes = static_cast<double>(volume(source->grid().shape) * size_of(source->dtype()));
    if (passes * bytes < (source->is_remote() ? 2 : 16) * kMiB) continue;
    plan.detours.push_back({source->name(), passes, false});
    if (passes > most_passes(*source)) plan.spilled.insert(source);
  }
  if (plan.spilled.size() > spilled_before) return false;
  if (!plan.spilled.empty()) schedule_spills(graph, sink.is_ordered(), plan);
  return true;
}

Plan plan_batches(const Sink& sink, const Budget& budget, std::int64_t download_bytes) {
  Plan plan{budget};
  plan.download_bytes = std::min(download_bytes, kMostDownloadBytes);
  plan.budget.buffer_bytes -= plan.download_bytes;
  while (!try_batches(sink, plan)) {
  }
  return plan;
}

// Downloads get half of the memory for buffers, or a quarter if the batches are short of it.
Plan plan_remote_batches(const Sink& sink, const Budget& budget) {
  Plan plan = plan_batches(sink, budget, budget.buffer_bytes / 2);
  const auto is_long = [](const Detour& detour) { return detour.via_scratch || detour.passes > 1.5; };
  return std::ranges::any_of(plan.detours, is_long) ? plan_batches(sink, budget, budget.buffer_bytes / 4)
                                                    : plan;
}

}  // namespace

std::int64_t footprint_of(const Unit& unit) {
  return unit.memory != nullptr ? kPageBytes : round_up(unit.bytes, kPageBytes);
}

std::int64_t Plan::memory_bytes() const {
  return arena_bytes + sink_bytes + budget.threads * budget.window_bytes + download_bytes;
}

Plan make_plan(const Sink& sink, const Resources& resources) {
  if (sink.unit_count() > kMaxUnits)
    throw invalid("the output has {}, and the limit is {}", counted(sink.unit_count(), "unit"), kMaxUnits);
  Budget budget = budget_of(resources);
  const int writers = reserve_writers(sink, budget);
  const bool is_remote = reads_remote(sink);
  const std::int64_t sink_bytes = reserve_for_sink(sink, is_remote, budget);
  Plan plan = is_remote ? plan_remote_batches(sink, budget) : plan_batches(sink, budget, 0);
  plan.writers = writers;
  plan.sink_bytes = sink_bytes;
  std::int64_t largest = 0;
  std::int64_t all = 0;
  for (const Batch& batch : plan.batches) {
    largest = std::max(largest, batch.bytes);
    all += batch.bytes;
  }
  // Enough to keep the threads and the store busy. More would only push the work out of the caches.
  const std::int64_t useful = std::max(
      3 * largest, (plan.budget.threads + (is_remote ? kRemoteUnits : 0) + writers) * kUsualUnitBytes);
  plan.arena_bytes = std::max(largest, std::min({useful, all, plan.budget.buffer_bytes}));
  share_with_sink(sink, largest, all, plan);
  return plan;
}

}  // namespace tensorferry
