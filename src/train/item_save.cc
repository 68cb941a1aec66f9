#include "train/item_save.h"

#include "core/error.h"
#include "core/stop.h"
#include "format/orbax/steps.h"
#include "store/machine.h"
#include "train/messages.h"

namespace tensorferry {

ItemSave::ItemSave(Tree tree, ItemOptions options, std::shared_ptr<ProcessGroup> group)
    : group_(std::move(group)), limit_(options.staging) {
  Snapshot snapshot{
      std::move(tree), {.orbax_tree_files = options.tree_files}, std::move(options.model_record)};
  snapshot.model_files = std::make_shared<const FileContents>(std::move(options.model_files));
  ShardOwners owners(snapshot.tree, *group_, options.process_index, /*is_piece=*/false);
  const auto offer = [&] { return pack(std::pair(host_id(), Binary{owners.offer(options.resources)})); };
  const auto judge = [&](std::vector<std::string>& offers) {
    std::vector<std::string> hosts;
    for (std::string& each : offers) {
      auto [host, shards] = unpack<std::pair<std::string, Binary>>(each);
      hosts.push_back(std::move(host));
      each = std::move(shards.bytes);
    }
    return ProcessGroup::Verdict{pack(std::pair(most_on_one_host(hosts), Binary{owners.settle(offers)}))};
  };
  const auto [on_host, writers] = unpack<std::pair<int, Binary>>(group_->decide(offer, judge).common);
  limit_.processes_on_host = on_host;
  orbax::ChunkOwnership ownership = owners.accept(writers.bytes);

  const auto place = [folder = options.folder](const std::optional<std::string>& leaders_name) {
    const Location item = folder().resolved();
    if (!leaders_name && orbax::is_item(item)) {
      throw advise(invalid("{} already holds a tree", item.shown()), {},
                   "save into an empty folder, as Orbax's checkpointers and managers do");
    }
    // A handler that is called on its own may be given a folder that does not exist yet.
    if (!leaders_name && item.store->traits().renames && !item.stat()) require_writable(item);
    return Destination{.place = item, .is_lent = true};
  };
  options.resources.cancel = &cancel_;
  save_ = std::make_unique<Save>(std::move(snapshot), std::move(ownership), place, options.orbax,
                                 options.resources, *group_);
}

std::optional<std::string> ItemSave::stage() {
  std::optional<std::string> note;
  forward_stop(cancel_, [&] { note = save_->stage(limit_); });
  return note;
}

void ItemSave::release() {
  forward_stop(cancel_, [&] { save_->release(); });
}

void ItemSave::finish() {
  go_to_background();
  std::exchange(save_, nullptr)->finish();
}

void require_writable(const Location& folder) {
  const Location file = folder / "tensorferry-probe";
  write_file(file, {});
  try {
    file.store->remove(file.path);
  } catch (const Error& error) {
    // A save needs no right to delete, and the empty file goes with its step.
    if (error.kind() != Error::Kind::kIo) throw;
  }
}

}  // namespace tensorferry
