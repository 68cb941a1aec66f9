#include "train/save.h"

#include <sys/resource.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/error.h"
#include "core/json.h"
#include "core/text.h"
#include "destination/destination.h"
#include "engine/run.h"
#include "engine/subset.h"
#include "format/orbax/names.h"
#include "format/orbax/reader.h"
#include "format/safetensors/reader.h"
#include "format/safetensors/writer.h"
#include "lora/settings.h"
#include "maxtext/layers.h"
#include "store/machine.h"
#include "train/messages.h"
#include "view/lower.h"

namespace tensorferry {
namespace {

// How many iterators the job has, those that a process holds, and the one that it writes itself, or -1.
using IteratorOffer = std::tuple<std::size_t, std::map<std::size_t, std::string>, std::int64_t>;

void save_safetensors(Tree tree, const std::string& metadata, const Destination& destination,
                      Resources resources) {
  const auto refuse = [&](const std::string& problem) {
    return advise(invalid("cannot save {}: {}", destination.place.shown(), problem), {},
                  "save to a path that does not end in .safetensors, which gives an Orbax checkpoint");
  };
  Sidecar sidecar;
  const Value fields = parse_json(metadata);
  for (const auto& [key, value] : fields.map()) {
    if (key != lora::kRecord) throw refuse("safetensors has no place for the metadata " + printable(key));
    sidecar.model[key] = value.json();
  }
  std::erase_if(tree, [](const Leaf& leaf) { return !leaf.tensor && leaf.kind != Leaf::Kind::kString; });
  for (const Leaf& leaf : tree) {
    if (!leaf.tensor) throw refuse(printable(leaf.path) + " is a string, and safetensors holds only arrays");
    const Source& source = source_of(leaf.tensor);
    for (std::int64_t chunk = 0; leaf.tensor.bytes() > 0 && chunk < source.grid().size(); ++chunk) {
      if (!source.has(chunk))
        throw refuse(printable(leaf.path) +
                     " is sharded across processes, and one process writes a safetensors file");
    }
  }
  const std::unique_ptr<Writer> writer =
      safetensors::make_writer(tree, destination.place.traits(), destination.place.name());
  const Budget budget = budget_of(resources);
  const HostCopies copies(tree, budget);
  resources.memory = budget.memory_bytes - copies.cache_bytes();
  Staging staging(destination);
  try {
    writer->begin(staging);
    run(*writer, make_plan(*writer, resources), resources);
    writer->finish(std::move(sidecar));
    staging.commit();
  } catch (const Error& error) {
    throw staging.cause_of(error);
  }
}

}  // namespace

int most_on_one_host(const std::vector<std::string>& hosts) {
  std::map<std::string, int> counts;
  int most = 0;
  for (const std::string& host : hosts) most = std::max(most, ++counts[host]);
  return most;
}

void go_to_background() {
  constexpr int kNiceness = 10;
  ::setpriority(PRIO_PROCESS, 0, ::getpriority(PRIO_PROCESS, 0) + kNiceness);
}

void require_storable(const Tree& tree, const std::string& item, const OrbaxOptions& options) {
  if (std::ranges::none_of(tree, orbax::is_in_optimizer_item))
    return orbax::require_distinct_names(tree, options.ocdbt);
  Tree model = tree;
  orbax::require_distinct_names(orbax::take_optimizer_item(model, item), options.ocdbt);
  orbax::require_distinct_names(model, options.ocdbt);
}

Save::Save(Snapshot snapshot, orbax::ChunkOwnership ownership, Place place, OrbaxOptions options,
           Resources resources, ProcessGroup& group, Engine engine)
    : snapshot_(std::move(snapshot)),
      ownership_(std::move(ownership)),
      place_(std::move(place)),
      options_(options),
      resources_(std::move(resources)),
      group_(group),
      engine_(std::move(engine)) {
  copies_.emplace(snapshot_.tree, budget_of(resources_));
}

std::optional<std::string> Save::stage(const StagingLimit& limit) noexcept try {
  const std::int64_t share = limit.bytes > 0 ? 0 : available_memory() / limit.processes_on_host / 2;
  const std::int64_t bytes =
      limit.bytes > 0 ? limit.bytes : std::min(share, limit.most_bytes > 0 ? limit.most_bytes : share);
  const HostCopies::Staged staged = copies_.value().stage(ownership_.owned, bytes, resources_.cancel);
  has_unstaged_ = staged.left_bytes > 0;
  if (!has_unstaged_) return std::nullopt;
  return fmt::format(
      "save() waits until {} are written, since this process's shards have {} and its staging memory is "
      "{}{}. "
      "A larger staging_memory shortens the pause",
      format_bytes(staged.left_bytes), format_bytes(staged.bytes + staged.left_bytes), format_bytes(bytes),
      bytes != share ? "" : ", half of its share of the host's free memory");
} catch (...) {
  failure_ = std::current_exception();
  return std::nullopt;
}

void Save::release() noexcept {
  try {
    if (has_unstaged_ && !failure_) write_unstaged();
  } catch (...) {
    failure_ = std::current_exception();
  }
  if (copies_) copies_->release_arrays();
}

void Save::write_unstaged() {
  begin();
  if (failure_) return;
  std::vector<std::int64_t> now;
  std::erase_if(unwritten_, [&](std::int64_t number) {
    const bool needs_caller =
        std::ranges::any_of(writer_->unit(number).segments, [&](const Segment& segment) {
          return copies_->needs_caller(source_of(writer_->tensors()[segment.tensor]), segment.box);
        });
    if (needs_caller) now.push_back(number);
    return needs_caller;
  });
  write_units(std::move(now));
}

void Save::begin() {
  if (agreed_failure_) std::rethrow_exception(agreed_failure_);
  if (std::exchange(has_begun_, true)) return;
  const auto offer = [&] {
    if (failure_) std::rethrow_exception(failure_);
    const orbax::IteratorFiles& iterators = snapshot_.placement.iterators;
    if (ownership_.rank == ownership_.leader ||
        !iterators.states.contains(snapshot_.own_iterator.value_or(-1)))
      snapshot_.own_iterator.reset();
    return pack(IteratorOffer(iterators.count, iterators.states, snapshot_.own_iterator.value_or(-1)));
  };
  const auto lead = [&](const std::vector<std::string>& offers) {
    return ProcessGroup::Verdict{begin_as_leader(offers)};
  };
  std::string ticket;
  try {
    ticket = group_.decide(offer, lead, ownership_.leader).common;
  } catch (...) {
    agreed_failure_ = std::current_exception();
    throw;
  }
  try {
    if (ownership_.rank != ownership_.leader) begin_as_guest(ticket);
  } catch (...) {
    failure_ = std::current_exception();
  }
}

// Returns the ticket with which the other processes join the attempt.
std::string Save::begin_as_leader(const std::vector<std::string>& iterators) {
  orbax::IteratorFiles& all = snapshot_.placement.iterators;
  for (const std::string& offer : iterators) {
    auto [count, states, own] = unpack<IteratorOffer>(offer);
    all.count = std::max(all.count, count);
    all.states.merge(states);
    if (own >= 0) all.written.insert(own);
  }
  if (all.states.size() < all.count && !snapshot_.is_piece)
    throw damaged("only {} of the {} data iterators' states are held by any process", all.states.size(),
                  all.count);
  const std::vector<Entry> of_guests = mapped(all.written, [&](std::size_t process) {
    return Entry{snapshot_.placement.iterator_file(process), false, std::ssize(all.states.at(process))};
  });
  const Destination destination = place_(std::nullopt);
  if (snapshot_.names_step) snapshot_.provenance[orbax::kStepName] = destination.place.name();
  make_writer(destination);
  writer_->begin(staging_.emplace(destination));
  if (!of_guests.empty()) staging_->announce(of_guests);
  return pack(std::pair(destination.place.name(), staging_->attempt_name()));
}

void Save::begin_as_guest(const std::string& ticket) {
  const auto [name, attempt] = unpack<std::pair<std::string, std::string>>(ticket);
  const Destination destination = place_(name);
  make_writer(destination);
  writer_->begin(staging_.emplace(destination, Staging::Role::kGuest, attempt));
  if (const std::optional<std::size_t> own = snapshot_.own_iterator)
    staging_->put(snapshot_.placement.iterator_file(*own), snapshot_.placement.iterators.states.at(*own));
}

void Save::make_writer(const Destination& destination) {
  orbax::Placement placement = snapshot_.placement;
  // A local step is read back as one item, to be copied to its run.
  if (!snapshot_.provenance.contains(kRunFolder)) {
    const std::vector<bool> is_optimizer = mapped(snapshot_.tree, orbax::is_in_optimizer_item);
    if (Tree optimizer = orbax::take_optimizer_item(snapshot_.tree, placement.item); !optimizer.empty()) {
      placement.other_trees.push_back({orbax::kOptimizerItem, std::move(optimizer), snapshot_.provenance});
      OwnedChunks of_model;
      OwnedChunks of_optimizer;
      for (std::size_t i = 0; i < is_optimizer.size(); ++i)
        (is_optimizer[i] ? of_optimizer : of_model).push_back(std::move(ownership_.owned[i]));
      append(of_model, std::move(of_optimizer));
      ownership_.owned = std::move(of_model);
    }
  }
  writer_ = orbax::make_writer(snapshot_.tree, destination.place.traits(), options_, std::move(placement),
                               ownership_);
  ownership_.owned = OwnedChunks();
  unwritten_.resize(writer_->unit_count());
  std::iota(unwritten_.begin(), unwritten_.end(), 0);
}

void Save::write_units(std::vector<std::int64_t> numbers) {
  if (numbers.empty()) return;
  Subset units(*writer_, std::move(numbers));
  Resources resources = resources_;
  resources.memory = budget_of(resources).memory_bytes - copies_.value().cache_bytes();
  if (engine_) return engine_(*writer_, units, resources);
  try {
    run(units, make_plan(units, resources), resources);
  } catch (const Error& error) {
    throw staging_->cause_of(error);
  }
}

void Save::finish() {
  begin();
  const auto write = [&] {
    if (failure_) std::rethrow_exception(failure_);
    write_units(std::move(unwritten_));
    copies_.reset();
    if (ownership_.rank == ownership_.leader) return std::string();
    std::string own = writer_->records();
    staging_->commit();
    return own;
  };
  const auto lead = [&](std::vector<std::string>& records) {
    commit(records);
    return ProcessGroup::Verdict();
  };
  group_.decide(write, lead, ownership_.leader);
}

void Save::commit(std::vector<std::string>& records) try {
  for (std::string& each : records) writer_->add_records(std::exchange(each, {}));
  Sidecar sidecar{snapshot_.provenance};
  if (snapshot_.model_files) {
    for (const auto& [name, content] : *snapshot_.model_files) {
      const std::string carried = fmt::format("{}/{}", kCarriedFolder, name);
      staging_->put(snapshot_.placement.item_prefix() + carried, content);
      sidecar.record(carried, content);
    }
  }
  writer_->finish(std::move(sidecar));
  staging_->commit();
} catch (const Error& error) {
  throw staging_->cause_of(error);
}

void save_tree(const Location& given, Tree tree, const std::string& metadata, bool overwrite,
               const OrbaxOptions& options, const Resources& resources, ProcessGroup& group,
               int process_index) {
  const bool is_file = given.path.ends_with(safetensors::kSuffix);
  Snapshot snapshot{std::move(tree)};
  ShardOwners owners(snapshot.tree, group, process_index, /*is_piece=*/false);
  Destination destination;
  const auto offer = [&] {
    if (is_file && orbax::needs_orbax(options))
      throw invalid("compress, zarr and ocdbt are for Orbax, and {} is safetensors", given.shown());
    destination = resolve_destination(given, is_file ? Destination::Kind::kFile : Destination::Kind::kFolder);
    snapshot.placement.content.metadata = orbax::with_layout(metadata, layout_of(snapshot.tree));
    return owners.offer(resources);
  };
  const auto judge = [&](const std::vector<std::string>& offers) {
    return ProcessGroup::Verdict{owners.settle(offers)};
  };
  const auto place = [&](const std::optional<std::string>& leaders_name) {
    if (leaders_name) return destination;
    settle(destination);
    destination.replaced = files_to_replace(destination, {overwrite, "pass overwrite=True"});
    return destination;
  };
  orbax::ChunkOwnership ownership = owners.accept(group.decide(offer, judge).common);
  if (!is_file)
    return Save(std::move(snapshot), std::move(ownership), place, options, resources, group).finish();
  group.run_on_all([&] {
    if (process_index == 0)
      save_safetensors(std::move(snapshot.tree), metadata, place(std::nullopt), resources);
  });
}

}  // namespace tensorferry
