// Writes a tree that is sharded across the processes of a job as one Orbax checkpoint.
#pragma once
#include "core/process_group.h"
#include "train/chunk_ownership.h"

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
  Tree tree;                   // holds stored arrays, whose chunks become the checkpoint's
  orbax::Placement placement;  // its iterators are those that this process has
  Provenance provenance;
  std::shared_ptr<const FileContents> model_files;  // they go into the item, as a conversion puts them
  std::optional<std::size_t> own_iterator;          // this process writes that file, and the leader any other
  bool is_piece = false;                            // processes that take no part in this save hold the rest
  bool names_step = false;  // the provenance gets the name of the destination, as orbax::kStepName
};

// Throws Error if the leaves of `tree` cannot be stored under their names. A Save finds that too, but later.
void require_storable(const Tree& tree, const std::string& item, const OrbaxOptions& options);

// Bounds a save's copies of the caller's arrays.
struct StagingLimit {
  std::int64_t bytes = 0;  // with 0, it is half of this process's share of the host's free memory
  int processes_on_host = 1;
  std::int64_t most_bytes = 0;  // if it is set, that share is no more than this
};

// Returns how many processes the fullest host has, from their host_id().
[[nodiscard]] int most_on_one_host(const std::vector<std::string>& hosts);

// Lowers the priority in favour of the training loop. On Linux this affects one thread and those it starts.
void go_to_background();

// Every process constructs it, and calls finish(). Destroying it earlier leaves no checkpoint. It takes two
// rounds of the group: one to open the destination, and one to commit.
class Save {
 public:
  // Returns the destination. The leader is given no name, and checks and clears the place. The others are
  // given the name of the leader's.
  using Place = std::function<Destination(const std::optional<std::string>& name)>;

  // Plans and writes `units`, which are some of the writer's. A simulation puts its own in the engine's
  // place.
  using Engine = std::function<void(Writer& writer, Sink& units, const Resources& resources)>;

  // It touches neither the store nor the group, which must outlive the Save.
  Save(Snapshot snapshot, orbax::ChunkOwnership ownership, Place place, OrbaxOptions options,
       Resources resources, ProcessGroup& group, Engine engine = {});

  // These two are for a caller that does not wait. An error is kept for finish(), where the other processes
  // expect it.

  // Copies the caller's arrays that need a copy, as far as `limit` allows. Returns a note if some are left.
  std::optional<std::string> stage(const StagingLimit& limit) noexcept;
  // Waits for the store to write what is left, if anything is, and lets go of the caller's arrays.
  void release() noexcept;

  // When it returns, the checkpoint is durable. It may be called from another thread.
  void finish();

 private:
  void begin();
  [[nodiscard]] std::string begin_as_leader(const std::vector<std::string>& iterators);
  void begin_as_guest(const std::string& ticket);
  void make_writer(const Destination& destination);
  void write_unstaged();
  void write_units(std::vector<std::int64_t> numbers);
  void commit(std::vector<std::string>& records);

  Snapshot snapshot_;
  orbax::ChunkOwnership ownership_;
  Place place_;
  OrbaxOptions options_;
  Resources resources_;
  ProcessGroup& group_;
  Engine engine_;
  std::optional<HostCopies> copies_;
  std::unique_ptr<orbax::SharedWriter> writer_;
  std::vector<std::int64_t> unwritten_;
  std::optional<Staging> staging_;
  bool has_unstaged_ = false;
  bool has_begun_ = false;
  std::exception_ptr failure_;         // the other processes learn of it in the next round
  std::exception_ptr agreed_failure_;  // all processes have it, and there is no further round
};

// Saves a checkpoint that is its own step and item, and returns once it is durable. `metadata` is a JSON
// object. A path that ends in .safetensors gets that one file, and not an Orbax checkpoint.
void save_tree(const Location& given, Tree tree, const std::string& metadata, bool overwrite,
               const OrbaxOptions& options, const Resources& resources, ProcessGroup& group,
               int process_index);

}  // namespace tensorferry
