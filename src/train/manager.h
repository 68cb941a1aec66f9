// Manages the checkpoints of a training run: when and where to save, what to keep, and where to resume.
//
// A Manager has a persistent Tier of steps (tier.h) and perhaps a LocalTier (local_tier.h). To save, it gives
// a Snapshot of the caller's ShardedArraySources to a Save (save.h), which writes and commits it with the
// other processes of the ProcessGroup. To restore, it chooses a step and calls a RestoreFunction, which fits
// the checkpoint to the caller's tree with adapt() (adapt.h) and reads it. restore.h does the same for a
// path.
//
// A piece is what one process saves of a step in its local folder: the chunks that it holds. A relay is a
// temporary checkpoint in the persistent folder, through which processes pass chunks that others lack.
#pragma once
#include <future>
#include <mutex>

#include "train/local_restore.h"
#include "train/local_tier.h"
#include "train/save.h"

namespace tensorferry {

struct ManagerOptions {
  std::int64_t interval = 1;
  Retention retention;
  std::optional<Location> local_folder;
  std::int64_t local_interval = 1;
  Retention local_retention{2};
  std::string item;  // by default that of the newest step, or `default`
  OrbaxOptions orbax;
  Resources resources;
  // This bounds a save's copies of the caller's arrays. With 0 it is a share of the host's free memory.
  std::int64_t staging_bytes = 0;
  Save::Engine engine;
};

struct SaveMode {
  bool force = false;                // the step goes to the persistent folder, whatever its number
  bool waits = false;                // the save is durable when the call returns
  std::optional<int> process_index;  // JAX's, which numbers the iterators; by default the rank
};

// Only one thread may use a Manager. In a multi-process job, every process constructs it and makes the same
// calls to save() and restore(). A StopScope on that thread ends any wait, while background work continues.
class Manager {
 public:
  // The copy to the persistent folder runs concurrently with later saves, so it has its own `copy_group`.
  Manager(const Location& folder, ManagerOptions options, const std::shared_ptr<ProcessGroup>& group,
          std::shared_ptr<ProcessGroup> copy_group);
  Manager(const Manager&) = delete;
  ~Manager();

  // Gives every later step these model files and this record of its model.
  void set_model(FileContents files, Provenance record) {
    model_files_ = std::make_shared<const FileContents>(std::move(files));
    model_record_ = std::move(record);
  }

  [[nodiscard]] bool is_due(std::int64_t step) const;
  [[nodiscard]] bool should_save(std::int64_t step) const { return step != last_step_ && is_due(step); }

  // Returns once the caller may change its arrays, and finishes in the background. Returns false if `step`
  // was the last one saved or restored. `iterator_state` is this process's, or empty. A save that is stopped
  // while it still reads the caller's arrays is dropped.
  bool save(std::int64_t step, Tree tree, const std::string& metadata, const std::string& iterator_state,
            SaveMode mode = {});

  // These wait, and throw the error of an earlier save or copy, once, as save() does.
  void wait_for_save();  // for the save in progress, but not for its copy
  void drain();          // for all background work
  void wait();           // until every save is durable in every tier: a copy that has failed is tried again

  // Throws the error of a save that has already failed, without waiting.
  void raise_failure();

  // Returns whether drain() would have to wait.
  [[nodiscard]] bool is_busy();

  // Returns the notes that saves and copies have produced since the last call.
  [[nodiscard]] std::vector<std::string> take_notes();

  // Returns the steps of both tiers, except those found damaged. It waits for a save in progress.
  [[nodiscard]] std::set<std::int64_t> steps();
  // Makes steps() answer from memory, without seeing what other jobs do. A save turns this on.
  void remember_steps(bool remembers = true) { remembers_steps_ = remembers; }
  // Opens `step`, for reading its metadata and iterator states.
  [[nodiscard]] Checkpoint peek(std::int64_t step);

  // Tries `step`, or else the steps from the newest down, and starts over if retention removes one meanwhile.
  // Returns the restored step, or nullopt if the run has none. Throws Error if all are damaged.
  std::optional<std::int64_t> restore(std::optional<std::int64_t> step, const RestoreFunction& attempt,
                                      std::vector<std::string>& notes);

  // Reads the steps from the newest down to the first intact one, so that steps() ends with that one. The
  // processes share the reading.
  void skip_damaged_steps();

 private:
  using Tally = std::map<std::int64_t, int>;  // for each step, how many processes list it

  // Chunks that a host lacks, of a step that only other hosts have, pass through this folder of the run.
  static constexpr const char* kRelayFolder = "tensorferry-relay";

  // The pieces of this many processes, spread over the job, hold the iterators of all. A host that has lost
  // its piece gets its position in the data from one of these keepers.
  static constexpr int kIteratorKeepers = 16;

  // A local save that has yet to be copied to the persistent folder.
  struct PendingCopy {
    std::string id;
    bool is_own = true;       // this manager wrote it, so each process has its piece in its own folder
    bool is_promised = true;  // save() has accepted it, so it is an error if it can never be copied
    std::optional<int> process_index;  // this process copies that iterator, and the leader any other
  };

  // Says which save occupies a step's place in the persistent folder. A damaged one counts as none.
  enum class Occupant : char { kNone = 'n', kThisSave = 't', kOtherSave = 'o' };

  // The outcome of trying one step.
  struct Reading {
    std::optional<Error> damage;
    std::string version;  // version_of_files() of the persistent step, before the confirming read
    bool is_retired = false;
  };

  // What the first process finds when the manager is made.
  struct Opening;

  // Says how far `listed_` can be trusted.
  enum class Listing : std::uint8_t {
    kOfTheStart,  // it is from when the manager was made
    kCurrent,
    kInDoubt,  // a save has failed, and may have been committed all the same
  };

  // The outcome of a save's one round before the loop goes on.
  struct Agreement {
    std::string id;  // it sorts after the ids of earlier saves
    orbax::ChunkOwnership ownership;
  };

  // These save, and are in manager.cc.
  Manager(const Opening& opening, ManagerOptions& options, std::shared_ptr<ProcessGroup> group,
          std::shared_ptr<ProcessGroup> copy_group);
  [[nodiscard]] static Opening open_run(const Location& folder, const ManagerOptions& options,
                                        ProcessGroup& group);
  [[nodiscard]] static bool is_over(const std::future<void>& work);
  void finish_writing();
  [[nodiscard]] Agreement agree_on_save(std::int64_t step, bool is_kept, const std::string& metadata,
                                        Snapshot& snapshot);

  void quarantine_existing(std::int64_t step);
  [[nodiscard]] Save::Place persistent_place(std::int64_t step);
  void start_save(std::int64_t step, Snapshot snapshot, Agreement agreement, bool is_kept, bool waits);
  void detach(Save& save);
  void finish_save(std::int64_t step, const std::string& id, bool is_kept, std::shared_ptr<Save> save);

  // These keep the list of steps and remove old ones, and are in retention.cc.
  [[nodiscard]] std::set<std::int64_t> listed_steps();
  void set_listing(Listing listing, std::optional<std::set<std::int64_t>> steps = {});
  void retire(std::int64_t durable, ProcessGroup& group);
  void remove_old_steps(std::int64_t durable, const std::set<std::int64_t>& known);
  void await_retiring(std::int64_t from_step = 0);
  void raise_retiring_failure();
  void join_retiring();
  void retire_local(std::int64_t durable);

  // These copy from the local folders to the persistent one, and are in copying.cc.
  [[nodiscard]] std::map<std::int64_t, PendingCopy> pending_copies();
  void add_pending_copy(std::int64_t step, PendingCopy due);
  void catch_up(std::vector<std::string>& notes);
  [[nodiscard]] bool persist_last_save();
  void start_copying();
  void join_copying();  // keeps its error for raise_copy_failure()
  void raise_copy_failure();
  void copy_now();
  void copy_steps(const std::map<std::int64_t, PendingCopy>& steps);
  [[nodiscard]] std::optional<Error> copy_step(std::int64_t step, const PendingCopy& due);
  [[nodiscard]] std::optional<Checkpoint> piece_of(std::int64_t step, const PendingCopy& due) const;
  [[nodiscard]] Occupant occupant_of(std::int64_t step, const std::string& id, ProcessGroup& group) const;
  [[nodiscard]] Snapshot snapshot_of(const std::optional<Checkpoint>& piece, ProcessGroup& group) const;
  [[nodiscard]] std::optional<Error> damage_in_piece(Checkpoint piece) const;
  void write_pieces(Snapshot snapshot, orbax::ChunkOwnership ownership, Save::Place place,
                    ProcessGroup& group) const;
  void copy_to_persistent(std::int64_t step, const PendingCopy& due, const std::optional<Checkpoint>& piece);

  // These resume, and are in resume.cc.
  [[nodiscard]] Tally tally(const std::function<std::set<std::int64_t>()>& list) const;
  void count_local_steps();
  [[nodiscard]] std::set<std::int64_t> damaged_steps();
  void unmark(std::int64_t step);
  void unmark_changed_steps();
  void read_share(const Checkpoint& checkpoint, int rank, int size) const;
  [[nodiscard]] Checkpoint open_persistent(const Location& place) const;
  [[nodiscard]] Reading restore_step(std::int64_t step, bool is_persistent, const RestoreFunction& attempt,
                                     std::vector<std::string>& notes);
  [[nodiscard]] bool was_retired(std::int64_t step, bool is_persistent);
  [[nodiscard]] Reading try_step(std::int64_t step, bool is_persistent, const RestoreFunction& attempt,
                                 std::vector<std::string>& notes);
  [[nodiscard]] std::set<std::int64_t> list_for_restore(std::vector<std::string>* notes);

  // These resume from the local folders, and are in local_resume.cc. `kept` is the id of the step's save in
  // the persistent folder, if that can be opened.
  [[nodiscard]] std::optional<std::string> id_in(const Location& place) const;
  [[nodiscard]] std::optional<Checkpoint> own_piece(std::int64_t step, const std::optional<std::string>& kept,
                                                    std::vector<std::string>& notes) const;
  void restore_locally(std::int64_t step, const Location& place, const std::optional<std::string>& kept,
                       const RestoreFunction& attempt, std::vector<std::string>& notes);
  void relay_what_lacks(std::int64_t step, const std::string& id, LocalRestore& local);
  void keep_iterators_in_memory();
  [[nodiscard]] std::string newest_save(const std::function<std::string()>& own_id) const;

  Tier persistent_;
  std::optional<LocalTier> local_;
  ManagerOptions options_;
  std::shared_ptr<ProcessGroup> group_;
  std::shared_ptr<ProcessGroup> copy_group_;
  ProcessGroup alone_;
  bool has_slow_store_;  // the persistent folder is a bucket, so the loop does not wait for it
  int processes_on_host_;
  int process_index_;
  bool has_said_blocking_ = false;
  bool has_met_damaged_piece_ = false;
  bool remembers_steps_ = false;
  std::optional<Checkpoint> restored_;  // the step that was restored, without its data, until the next save
  std::shared_ptr<const FileContents> model_files_;
  Provenance model_record_;
  std::int64_t last_step_ = -1;  // the last step that was saved or restored
  std::string last_id_;          // the id of that save
  bool has_caught_up_ = false;
  std::future<void> saving_;

  // While saving_ runs, only its thread uses these two.
  bool is_committed_ = false;
  Tally local_holders_;
  std::future<void> copying_;
  std::exception_ptr copy_failure_;

  std::mutex mutex_;                             // guards the rest
  std::map<std::int64_t, std::string> damaged_;  // each with its Reading::version
  std::map<std::int64_t, PendingCopy> pending_;  // the same in all processes while nothing is being copied
  std::vector<std::string> notes_;
  std::set<std::int64_t> listed_;  // the persistent steps, without those that retention has given up
  Listing listing_ = Listing::kOfTheStart;

  // Only the first process removes steps, on a thread of its own.
  std::shared_future<void> retiring_;
  std::int64_t retiring_up_to_ = -1;
  std::exception_ptr retiring_failure_;
  // Only that thread uses these two.
  std::vector<RemovedStep> removed_;  // the steps that it has lately removed from a bucket
  bool has_cleared_relay_ = false;
};

}  // namespace tensorferry
