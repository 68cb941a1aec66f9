#include "ops/save.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/parallel.h"
#include "engine/run.h"
#include "engine/subset.h"
#include "ops/destination.h"
#include "ops/held_array.h"
#include "ops/share.h"
#include "ops/translate.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kEnginePerThread = 32 * kMiB;

}  // namespace

Save::Save(Snapshot snapshot, const Location& destination, const OrbaxOptions& options, Resources resources,
           Peers& peers)
    : snapshot_(std::move(snapshot)), resources_(std::move(resources)), peers_(peers) {
  const orbax::Share share = share_out(
      snapshot_.tree, snapshot_.provenance.contains(kSaveId) ? snapshot_.provenance.at(kSaveId) : "",
      snapshot_.is_piece, peers);
  leads_ = share.leader == share.rank;

  peers.together([&] {
    writer_ = orbax::make_writer(snapshot_.tree, destination.traits(), options, snapshot_.placement, share);
    if (leads_) staging_.emplace(destination, Staging::Kind::kFolder);
  });
  peers.together([&] {
    if (!leads_) staging_.emplace(destination, Staging::Kind::kGuest);
  });
  writer_->begin(*staging_);
  unwritten_.resize(writer_->unit_count());
  std::iota(unwritten_.begin(), unwritten_.end(), 0);
}

void Save::write_units(std::vector<std::int64_t> numbers) {
  if (numbers.empty()) return;
  Subset units(*writer_, std::move(numbers));
  run(units, make_plan(units, resources_), resources_);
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
      const auto* array = dynamic_cast<const HeldArray*>(&source_of(writer_->tensors()[segment.tensor]));
      if (array == nullptr || !array->is_fleeting()) continue;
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
  const std::vector<std::string> records = peers_.gather([&] {
    if (failure_) std::rethrow_exception(failure_);
    write_units(std::move(unwritten_));
    copies_.reset();
    if (leads_) return std::string();
    staging_->commit();
    return writer_->records();
  });
  peers_.together([&] {
    if (!leads_) return;
    for (const std::string& each : records) writer_->add_records(each);
    writer_->finish({snapshot_.provenance});
    staging_->commit();
  });
}

void save_tree(const Location& destination, Tree tree, const std::string& metadata, bool overwrite,
               const OrbaxOptions& options, const Resources& resources, Peers& peers) {
  Snapshot snapshot{std::move(tree)};
  peers.together([&] {
    require_destination(destination, false, nullptr, overwrite);
    snapshot.placement.content.metadata = orbax::with_layout(metadata, layout_of(snapshot.tree));
  });
  Save(std::move(snapshot), destination, options, resources, peers).finish();
}

}  // namespace tensorferry
