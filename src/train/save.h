// Writes a tree that the processes of a job hold between them as one Orbax checkpoint.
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

struct Snapshot {
  Tree tree;  // of stored arrays, whose chunks become the checkpoint's
  orbax::Placement placement;
  Provenance provenance;
  bool is_piece = false;  // processes that take no part in this save hold the rest of the chunks
};

// All processes take each of the three steps. Dropping it before finish() leaves no checkpoint.
class Save {
 public:
  // The leading process judges `destination`. `peers` outlives this.
  Save(Snapshot snapshot, const Destination& destination, const OrbaxOptions& options, Resources resources,
       ProcessGroup& group);

  // Frees the caller's fleeting arrays: copies what fits in the memory budget, and writes the rest now. An
  // error is kept for finish(), where the other processes are waiting to hear of it.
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
  Resources resources_;
  ProcessGroup& group_;
  bool leads_ = false;
  std::optional<Staging> staging_;
  std::optional<Arena> copies_;
  std::exception_ptr failure_;
};

// One checkpoint that is its own step and item, durable when this returns. `metadata` is a JSON object.
void save_tree(const Location& given, Tree tree, const std::string& metadata, bool overwrite,
               const OrbaxOptions& options, const Resources& resources, ProcessGroup& group);

}  // namespace tensorferry
