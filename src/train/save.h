// Writes a tree that is sharded across the processes of a job as one Orbax checkpoint.
#pragma once
#include "core/process_group.h"
#include "engine/arena.h"
#include "format/orbax/writer.h"

namespace tensorferry {

// The key in a local step's provenance that names the persistent folder of its run.
inline constexpr const char* kRunFolder = "run_folder";
// The key in a local step's provenance that says that the step is to be copied to the persistent folder.
inline constexpr const char* kIsDue = "is_due";
// The key beside it that holds the persistent folder's Retention at the time, as "NEWEST PERIOD".
inline constexpr const char* kRetention = "retention";

// The content of each file, by its name.
using FileContents = std::map<std::string, std::string>;

struct Snapshot {
  Tree tree;  // holds stored arrays, whose chunks become the checkpoint's
  orbax::Placement placement;
  Provenance provenance;
  bool is_piece = false;  // processes that take no part in this save hold the rest of the chunks
  std::shared_ptr<const FileContents> model_files;  // they go into the item, as a conversion puts them
};

// Every process constructs it, and calls detach() and finish(). Destroying it earlier leaves no checkpoint.
class Save {
 public:
  // The leading process checks `destination`. `group` must outlive the Save.
  Save(Snapshot snapshot, const Destination& destination, const OrbaxOptions& options, Resources resources,
       ProcessGroup& group);

  // Releases the caller's arrays that need a copy: copies what fits in the memory budget, and writes the rest
  // before returning. An error is kept for finish(), where the other processes expect it.
  void detach() noexcept;

  // When it returns, the checkpoint is durable. It may be called from another thread.
  void finish();

 private:
  void stage_and_write();
  void write_units(std::vector<std::int64_t> numbers);

  Tree tree_;
  std::unique_ptr<orbax::SharedWriter> writer_;
  std::vector<std::int64_t> unwritten_;
  Provenance provenance_;
  std::shared_ptr<const FileContents> model_files_;
  std::string item_prefix_;
  Resources resources_;
  ProcessGroup& group_;
  bool leads_ = false;
  std::optional<Staging> staging_;
  std::optional<Arena> copies_;
  std::exception_ptr failure_;
};

// Saves a checkpoint that is its own step and item, and returns once it is durable. `metadata` is a JSON
// object. A path that ends in .safetensors gets that one file, and not an Orbax checkpoint.
void save_tree(const Location& given, Tree tree, const std::string& metadata, bool overwrite,
               const OrbaxOptions& options, const Resources& resources, ProcessGroup& group);

}  // namespace tensorferry
