// Saves one step on simulated hosts, with the product's own manager, planner and commit, but no tensor data.
// The hosts are threads, and their bucket is in memory. benchmarks/pods.py drives it.
//
//   simulate_pod HOSTS DEVICES_PER_HOST SHARDS < LEAVES
//
// LEAVES is a JSON list of a name, a shape, and the axis that is cut into SHARDS, or -1. Devices beyond
// SHARDS are replicas. It prints its measurements as JSON.
#include <malloc.h>

#include <ctime>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "../unit/memory_store.h"
#include "../unit/thread_group.h"
#include "core/stopwatch.h"
#include "engine/plan.h"
#include "train/manager.h"
#include "view/lower.h"
#include "view/views.h"

namespace tensorferry {
namespace {

using nlohmann::json;

constexpr std::int64_t kObjectBytes = kGiB;
constexpr std::size_t kIteratorBytes = 1000;

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
}

std::int64_t resident_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::int64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == field) status >> kib;
  }
  return kib * kKiB;
}

// What the first process sees of one round.
struct Round {
  bool blocks_the_loop = false;
  std::int64_t message_bytes = 0;  // of all processes
  std::int64_t verdict_bytes = 0;
  double judge_seconds = 0;
  std::int64_t judge_bytes = 0;  // by how much the judge raised the resident memory
};

class MeasuredGroup final : public ThreadGroup {
 public:
  using ThreadGroup::ThreadGroup;

  std::vector<Round> rounds;
  std::map<std::thread::id, double> cpu_seconds;  // of each thread, at the end of its last round

 private:
  std::vector<std::string> gather(std::string message, int leader) override {
    std::vector<std::string> messages = ThreadGroup::gather(std::move(message), leader);
    if (rank() != leader) return messages;
    Round& round = rounds.emplace_back(Round{std::this_thread::get_id() == loop_});
    for (const std::string& each : messages) round.message_bytes += std::ssize(each);
    // All other hosts wait meanwhile, so what the process does now is the leader's.
    malloc_trim(0);
    std::ofstream("/proc/self/clear_refs") << 5;
    round.judge_bytes = -resident_bytes("VmRSS:");
    watch_ = {};
    return messages;
  }

  Reply scatter(const Verdict* verdict) override {
    if (verdict != nullptr) {
      Round& round = rounds.back();
      round.judge_seconds = watch_.seconds();
      round.judge_bytes += resident_bytes("VmHWM:");
      round.verdict_bytes = std::ssize(verdict->common);
    }
    cpu_seconds[std::this_thread::get_id()] = thread_seconds();
    return ThreadGroup::scatter(verdict);
  }

  std::thread::id loop_ = std::this_thread::get_id();
  Stopwatch watch_;
};

struct Pod {
  int hosts;
  int devices_per_host;
  int shards;
  json leaves;

  [[nodiscard]] Tree tree_of(int host) const {
    static constexpr std::byte kNoData{};
    const int replica_hosts = shards / devices_per_host;
    Tree tree;
    for (const json& leaf : leaves) {
      const auto sizes = leaf[1].get<std::vector<std::int64_t>>();
      const int axis = leaf[2];
      Grid grid{{sizes.begin(), sizes.end()}, {sizes.begin(), sizes.end()}};
      if (axis >= 0) grid.cell[axis] /= shards;
      auto array = std::make_shared<ShardedArraySource>(leaf[0], DType::kFloat32, grid, false,
                                                        ShardedArraySource::Scope::kGlobal);
      const Replicas replicas =
          axis < 0 ? Replicas{0, host, hosts} : Replicas{1, host / replica_hosts, hosts / replica_hosts};
      for (int device = 0; device < (axis < 0 ? 1 : devices_per_host); ++device) {
        const int shard = axis < 0 ? 0 : (host * devices_per_host + device) % shards;
        array->add_shard(grid.box(shard).origin, {.in_memory = {&kNoData}, .replicas = replicas});
      }
      tree.push_back({parse_path(leaf[0].get<std::string>()), stored(array)});
    }
    return tree;
  }
};

// Plans the units, and records them as written at their raw size. Returns that size.
std::int64_t pretend_to_write(Writer& writer, Sink& units, const Resources& resources) {
  std::ignore = make_plan(units, resources);
  std::int64_t total = 0;
  for (std::int64_t number = 0; number < writer.unit_count(); ++number) {
    UnitRecord record{.number = number, .offset = total % kObjectBytes};
    record.object = total / kObjectBytes + 1;
    for (const Segment& segment : writer.unit(number).segments) {
      const std::int64_t bytes = source_of(writer.tensors()[segment.tensor]).chunk_bytes();
      // Encoded lengths and checksums differ from chunk to chunk, and so do not compress in the index.
      const auto noise =
          static_cast<std::uint32_t>(std::hash<std::string>()(std::to_string(total + record.length)));
      const std::int64_t length = bytes - noise % (bytes / 64 + 1);
      append(record.words, {static_cast<std::uint32_t>(length), noise});
      record.length += length;
    }
    writer.restore(record);
    total += record.length;
  }
  return total;
}

json simulate(const Pod& pod) {
  const auto bucket = std::make_shared<MemoryStore>(
      Store::Traits{.renames = false, .min_part_bytes = 5 * kMiB, .is_remote = true});
  ThreadGroup::Room room(pod.hosts);
  std::vector<std::int64_t> written(pod.hosts);
  std::vector<double> cpu_seconds(pod.hosts);
  std::vector<Round> rounds;
  const auto host = [&](int rank) {
    const auto group = std::make_shared<MeasuredGroup>(room, rank);
    ManagerOptions options{.resources = {.memory = kGiB, .threads = 1}, .staging_bytes = kGiB};
    options.engine = [&](Writer& writer, Sink& units, const Resources& resources) {
      written[rank] = pretend_to_write(writer, units, resources);
    };
    Manager manager({bucket, "/run"}, options, group, std::make_shared<ProcessGroup>());
    std::vector<std::string> notes;
    manager.restore(std::nullopt, {}, notes);
    group->rounds.clear();
    cpu_seconds[rank] = -thread_seconds();
    manager.save(1, pod.tree_of(rank), "{}", json(std::string(kIteratorBytes, 'x')).dump());
    manager.wait();
    for (const auto& [thread, seconds] : group->cpu_seconds) cpu_seconds[rank] += seconds;
    if (rank == 0) rounds = group->rounds;
  };
  {
    std::vector<std::jthread> hosts;
    hosts.reserve(pod.hosts);
    for (int rank = 0; rank < pod.hosts; ++rank) hosts.emplace_back(host, rank);
  }
  json result{{"written", written}, {"cpu_seconds", cpu_seconds}, {"metadata_bytes", 0}};
  for (const Round& round : rounds) {
    result["rounds"].push_back({{"blocks_the_loop", round.blocks_the_loop},
                                {"message_bytes", round.message_bytes},
                                {"verdict_bytes", round.verdict_bytes},
                                {"judge_seconds", round.judge_seconds},
                                {"judge_bytes", round.judge_bytes}});
  }
  std::int64_t metadata_bytes = 0;
  for (const Entry& file : bucket->list_files("/run/1/default")) metadata_bytes += file.size;
  result["metadata_bytes"] = metadata_bytes;
  for (const Leaf& leaf : pod.tree_of(0)) {
    const Shape& tile = source_of(leaf.tensor).grid().cell;
    result["tiles"].push_back(std::vector(tile.begin(), tile.end()));
  }
  return result;
}

}  // namespace
}  // namespace tensorferry

int main(int count, char** words) try {
  if (count != 4) throw std::invalid_argument("usage: simulate_pod HOSTS DEVICES_PER_HOST SHARDS < LEAVES");
  const tensorferry::Pod pod{std::stoi(words[1]), std::stoi(words[2]), std::stoi(words[3]),
                             nlohmann::json::parse(std::cin)};
  std::cout << tensorferry::simulate(pod) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
