#include "train/save.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/error.h"
#include "core/json.h"
#include "core/parallel.h"
#include "core/text.h"
#include "destination/destination.h"
#include "engine/run.h"
#include "engine/subset.h"
#include "format/orbax/reader.h"
#include "format/safetensors/reader.h"
#include "format/safetensors/writer.h"
#include "lora/settings.h"
#include "maxtext/layers.h"
#include "train/sharded_array.h"
#include "view/lower.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kEnginePerThread = 32 * kMiB;

// Returns the large leaves that are no global arrays. A piece records them, for its copy to the run's folder.
std::set<std::string> host_local_leaves(const Tree& tree, bool is_piece, Provenance& provenance) {
  constexpr const char* kKey = "host_local";
  std::set<std::string> names;
  if (const auto recorded = provenance.extract(kKey))
    names = parse_json(recorded.mapped(), kKey).get<std::set<std::string>>();
  for (const Leaf& leaf : tree) {
    if (!leaf.tensor || leaf.tensor.bytes() < kLeastSharedBytes) continue;
    const auto* array = dynamic_cast<const ShardedArraySource*>(&source_of(leaf.tensor));
    if (array != nullptr && array->is_local()) names.insert(join(leaf.path));
  }
  if (is_piece && !names.empty()) provenance[kKey] = dump_json(names);
  return names;
}

void save_safetensors(Tree tree, const std::string& metadata, const Destination& destination,
                      const Resources& resources) {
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

Save::Save(Snapshot snapshot, const Destination& destination, const OrbaxOptions& options,
           Resources resources, ProcessGroup& group)
    : tree_(std::move(snapshot.tree)),
      provenance_(std::move(snapshot.provenance)),
      model_files_(std::move(snapshot.model_files)),
      item_prefix_(snapshot.placement.item_prefix()),
      resources_(std::move(resources)),
      group_(group) {
  orbax::Placement& placement = snapshot.placement;
  // A local step is read back as one item, to be copied to its run.
  Tree optimizer =
      provenance_.contains(kRunFolder) ? Tree() : orbax::take_optimizer_item(tree_, placement.item);
  Tree leaves = tree_;
  append(leaves, optimizer);
  if (!optimizer.empty())
    placement.other_trees.push_back({orbax::kOptimizerItem, std::move(optimizer), provenance_});

  const std::string id = provenance_.contains(kSaveId) ? provenance_.at(kSaveId) : "";
  const orbax::ChunkOwnership ownership = assign_chunks(
      leaves, id, snapshot.is_piece, host_local_leaves(leaves, snapshot.is_piece, provenance_), group);
  leads_ = ownership.leader == ownership.rank;

  const std::vector<std::string> tickets = group.all_gather([&] {
    writer_ = orbax::make_writer(tree_, destination.place.traits(), options, std::move(placement), ownership);
    if (!leads_) return std::string();
    writer_->begin(staging_.emplace(destination));
    return staging_->attempt_name();
  });
  group.run_on_all([&] {
    if (!leads_)
      writer_->begin(staging_.emplace(destination, Staging::Role::kGuest, tickets[ownership.leader]));
  });
  unwritten_.resize(writer_->unit_count());
  std::iota(unwritten_.begin(), unwritten_.end(), 0);
}

void Save::write_units(std::vector<std::int64_t> numbers) {
  if (numbers.empty()) return;
  Subset units(*writer_, std::move(numbers));
  try {
    run(units, make_plan(units, resources_), resources_);
  } catch (const Error& error) {
    throw staging_->cause_of(error);
  }
}

void Save::detach() noexcept {
  try {
    stage_and_write();
  } catch (...) {
    failure_ = std::current_exception();
  }
}

void Save::stage_and_write() {
  const Budget budget = budget_of(resources_);
  resources_.memory = std::min(budget.memory_bytes / 2, budget.threads * kEnginePerThread);
  const std::int64_t room = budget.memory_bytes - resources_.memory;
  copies_.emplace(room);
  std::int64_t used = 0;
  std::vector<std::function<void()>> copy_tasks;
  std::vector<std::int64_t> now;
  std::erase_if(unwritten_, [&](std::int64_t number) {
    const Unit unit = writer_->unit(number);
    const bool fits = used + unit.bytes <= room;
    for (const Segment& segment : unit.segments) {
      const auto* array =
          dynamic_cast<const ShardedArraySource*>(&source_of(writer_->tensors()[segment.tensor]));
      if (array == nullptr || !array->needs_copy()) continue;
      if (!fits) {
        now.push_back(number);
        return true;
      }
      copy_tasks.push_back(array->stage(array->grid().number_at(segment.box.origin), &copies_->all()[used]));
      used += volume(segment.box.shape) * size_of(array->dtype());
    }
    return false;
  });
  parallel_for(copy_tasks.size(), budget.threads, [&](std::size_t i) { copy_tasks[i](); });
  write_units(std::move(now));
}

void Save::finish() {
  const std::vector<std::string> records = group_.all_gather([&] {
    if (failure_) std::rethrow_exception(failure_);
    write_units(std::move(unwritten_));
    copies_.reset();
    if (leads_) return std::string();
    std::string own = writer_->records();
    staging_->commit();
    return own;
  });
  group_.run_on_all([&] {
    if (!leads_) return;
    for (const std::string& each : records) writer_->add_records(each);
    try {
      Sidecar sidecar{provenance_};
      if (model_files_) {
        for (const auto& [name, content] : *model_files_) {
          const std::string carried = fmt::format("{}/{}", kCarriedFolder, name);
          staging_->put(item_prefix_ + carried, content);
          sidecar.record(carried, content);
        }
      }
      writer_->finish(std::move(sidecar));
      staging_->commit();
    } catch (const Error& error) {
      throw staging_->cause_of(error);
    }
  });
}

void save_tree(const Location& given, Tree tree, const std::string& metadata, bool overwrite,
               const OrbaxOptions& options, const Resources& resources, ProcessGroup& group) {
  const bool is_file = given.path.ends_with(safetensors::kSuffix);
  Snapshot snapshot{std::move(tree)};
  Destination destination;
  group.run_on_all([&] {
    destination = resolve_destination(given, is_file ? Destination::Kind::kFile : Destination::Kind::kFolder);
    if (group.rank() == 0) {
      settle(destination);
      destination.replaced = files_to_replace(destination, {overwrite, "pass overwrite=True"});
    }
    snapshot.placement.content.metadata = orbax::with_layout(metadata, layout_of(snapshot.tree));
  });
  if (!is_file) return Save(std::move(snapshot), destination, options, resources, group).finish();
  group.run_on_all([&] {
    if (orbax::needs_orbax(options))
      throw invalid("compress, zarr and ocdbt are for Orbax, and {} is safetensors", given.shown());
    if (group.rank() == 0) save_safetensors(std::move(snapshot.tree), metadata, destination, resources);
  });
}

}  // namespace tensorferry
