// The checkpoints of a training run: when to save, where, what to keep, and which step to resume from.
#pragma once
#include <future>
#include <mutex>

#include "ops/state/save.h"
#include "run/local_tier.h"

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
};

// The key in a local step's provenance that says that the step is to be copied to the persistent folder.
inline constexpr const char* kIsDue = "is_due";

struct SaveMode {
  bool force = false;  // the step goes to the persistent folder, whatever its number
  bool waits = false;  // the save is durable when the call returns
};

// Restores the caller's state from a checkpoint. It throws Error::Kind::kDamaged to have another one tried.
using Attempt = std::function<void(const Checkpoint&)>;

// Used from one thread. In a job of several processes, all construct it and call save() and restore() alike.
class Manager {
 public:
  // The copy to the persistent folder runs beside later saves, so it has peers of its own.
  Manager(const Location& folder, ManagerOptions options, std::shared_ptr<Peers> peers,
          std::shared_ptr<Peers> copy_peers);
  Manager(const Manager&) = delete;
  ~Manager();

  [[nodiscard]] bool should_save(std::int64_t step) const;

  // Returns once the caller may change its arrays, and the rest goes on in the background. False if `step` is
  // the one that was last saved or restored. `iterator_state` is this process's, or empty.
  bool save(std::int64_t step, Tree tree, const std::string& metadata, const std::string& iterator_state,
            SaveMode mode = {});

  // Until every save is durable in every tier. This and save() throw the error of an earlier save, once.
  void wait();

  // Throws the error of a save that has failed by now, without waiting.
  void raise_failure();

  // In either tier, but for those that were found damaged. It waits for a save that is under way.
  [[nodiscard]] std::set<std::int64_t> steps();
  // For its metadata and iterator states.
  [[nodiscard]] Checkpoint peek(std::int64_t step);

  // Tries `step`, or else the steps from the newest down. Returns the one that worked, or nothing if the run
  // has none. Throws Error if all are damaged.
  std::optional<std::int64_t> restore(std::optional<std::int64_t> step, const Attempt& attempt,
                                      std::vector<std::string>& notes);

  // Reads the steps from the newest down to the first that is whole, so that steps() ends with that one.
  void pass_over_damage();

 private:
  void settle();  // waits for the save that is under way, but not for its copy
  [[nodiscard]] std::set<std::int64_t> damaged_steps();
  [[nodiscard]] std::string agree_on_save(std::int64_t step);
  void make_way(std::int64_t step);
  void start_save(std::int64_t step, Snapshot snapshot, bool is_kept, bool waits);
  void finish_save(std::int64_t step, bool is_kept, std::shared_ptr<Save> save);
  void persist(std::int64_t step);
  void copy_out(std::int64_t step);
  void complete(std::int64_t step, const std::optional<Checkpoint>& piece, Peers& peers);
  void retire(std::int64_t durable, Peers& peers);
  void count_local_steps();
  [[nodiscard]] std::optional<Checkpoint> own_piece(std::int64_t step, bool is_persistent,
                                                    std::vector<std::string>& notes) const;
  int agree_on_pieces(std::int64_t step, bool is_persistent, std::optional<Checkpoint>& piece,
                      std::vector<std::string>& notes) const;
  void catch_up(std::int64_t resumed, std::vector<std::string>& notes);
  void restore_step(std::int64_t step, bool is_persistent, const Attempt& attempt,
                    std::vector<std::string>& notes);

  Tier persistent_;
  std::optional<LocalTier> local_;
  ManagerOptions options_;
  std::shared_ptr<Peers> peers_;
  std::shared_ptr<Peers> copy_peers_;
  Peers alone_;
  std::int64_t last_step_ = -1;                // that was saved or restored
  std::map<std::int64_t, int> local_holders_;  // for each step, how many processes have it locally

  std::future<void> saving_;
  std::future<void> copying_;  // set by the thread of saving_, or while there is none
  std::int64_t copying_step_ = -1;
  std::mutex mutex_;
  std::set<std::int64_t> damaged_;  // guarded by mutex_
};

}  // namespace tensorferry
