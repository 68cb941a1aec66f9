#include "ops/state/save.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/parallel.h"
#include "engine/run.h"
#include "engine/subset.h"
#include "format/orbax/optimizer_item.h"
#include "ops/destination.h"
#include "ops/state/held_array.h"
#include "ops/state/share.h"
#include "ops/translate/translate.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kEnginePerThread = 32 * kMiB;

}  // namespace

Save::Save(Snapshot snapshot, const Location& destination, const OrbaxOptions& options, Resources resources,
           Peers& peers)
    : provenance_(std::move(snapshot.provenance)), resources_(std::move(resources)), peers_(peers) {
  // A local step is read back as one item, to be copied to its run.
  if (!provenance_.contains(kRunFolder)) {
    Tree optimizer = orbax::take_optimizer_item(snapshot.tree, snapshot.placement.item);
    // A process that has lost its piece has no tree to tell by.
    if (std::ranges::count(peers.gather([&] { return optimizer.empty() ? "" : "1"; }), "1") > 0)
      items_.push_back({std::move(optimizer), {.step = orbax::kOptimizerItem}});
  }
  items_.push_back({std::move(snapshot.tree), std::move(snapshot.placement)});

  std::vector<orbax::Share> shares;
  const std::string id = provenance_.contains(kSaveId) ? provenance_.at(kSaveId) : "";
  for (Item& item : items_) shares.push_back(share_out(item.tree, id, snapshot.is_piece, peers));
  leads_ = shares.back().leader == shares.back().rank;

  peers.together([&] {
    for (std::size_t i = 0; i < items_.size(); ++i) {
      Item& item = items_[i];
      item.writer = orbax::make_writer(item.tree, destination.traits(), options, item.placement, shares[i]);
    }
    if (leads_) staging_.emplace(destination, Staging::Kind::kFolder);
  });
  peers.together([&] {
    if (!leads_) staging_.emplace(destination, Staging::Kind::kFolder, Staging::Role::kGuest);
  });
  for (Item& item : items_) {
    item.writer->begin(*staging_);
    item.unwritten.resize(item.writer->unit_count());
    std::iota(item.unwritten.begin(), item.unwritten.end(), 0);
  }
}

void Save::write_units(const Item& item, std::vector<std::int64_t> numbers) {
  if (numbers.empty()) return;
  Subset units(*item.writer, std::move(numbers));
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
  for (Item& item : items_) {
    std::vector<std::function<void()>> copy_tasks;
    std::vector<std::int64_t> now;
    std::erase_if(item.unwritten, [&](std::int64_t number) {
      const Unit unit = item.writer->unit(number);
      const bool fits = used + unit.bytes <= room;
      for (const Segment& segment : unit.segments) {
        const auto* array =
            dynamic_cast<const HeldArray*>(&source_of(item.writer->tensors()[segment.tensor]));
        if (array == nullptr || !array->is_fleeting()) continue;
        if (!fits) {
          now.push_back(number);
          return true;
        }
        copy_tasks.push_back(
            array->stage(array->grid().number_at(segment.box.origin), &copies_->all()[used]));
        used += volume(segment.box.shape) * size_of(array->dtype());
      }
      return false;
    });
    parallel_for(copy_tasks.size(), budget.threads, [&](std::size_t i) { copy_tasks[i](); });
    write_units(item, std::move(now));
  }
}

void Save::finish() {
  std::vector<std::vector<std::string>> records;
  for (Item& item : items_) {
    records.push_back(peers_.gather([&] {
      if (failure_) std::rethrow_exception(failure_);
      write_units(item, std::move(item.unwritten));
      if (&item == &items_.back()) {
        copies_.reset();
        if (!leads_) staging_->commit();
      }
      return leads_ ? std::string() : item.writer->records();
    }));
  }
  peers_.together([&] {
    if (!leads_) return;
    for (std::size_t i = 0; i < items_.size(); ++i) {
      for (const std::string& each : records[i]) items_[i].writer->add_records(each);
      items_[i].writer->finish({provenance_});
    }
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
