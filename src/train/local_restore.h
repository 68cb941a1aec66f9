// One process's part in restoring a step from the local folders of a job. The process reads its own piece,
// and only the chunks that this lacks come from elsewhere.
#pragma once
#include "engine/fill.h"
#include "train/chunk_ownership.h"

namespace tensorferry {

// Restores the caller's state from a checkpoint. If it throws Error::Kind::kDamaged, the manager retries that
// checkpoint once, and then tries another. The processes do not all call it equally often.
using RestoreFunction = std::function<void(const Checkpoint&)>;

// A RestoreFunction calls this before it reads a checkpoint that `is_local`. Throws Error if a chunk is
// lacking, after noting all that are, so that they can be fetched together.
void require_held(const std::vector<Request>& requests);

// Returns whether a chunk of a checkpoint that `is_local` is in this process's own piece.
[[nodiscard]] bool is_in_piece(const Source& array, std::int64_t chunk);

class LocalRestore {
 public:
  using Open = std::function<Checkpoint()>;

  // `reopen` opens the piece again, for a second read.
  LocalRestore(std::optional<Checkpoint> piece, Open reopen, const RestoreFunction& attempt);

  // Reads the piece, with `rest` for the chunks that it lacks. `rest` may be empty. Returns whether the state
  // is restored, and does nothing if it was already.
  bool read(const Open& rest);

  // A piece that proved damaged is dropped.
  void drop_piece(const Error& damage);
  [[nodiscard]] const std::optional<Checkpoint>& piece() const { return piece_; }
  [[nodiscard]] const std::optional<Error>& damage_of_piece() const { return damage_of_piece_; }
  [[nodiscard]] bool is_done() const { return is_done_; }
  // Returns why the last read() did not restore the state.
  [[nodiscard]] Error failure() const;
  // Returns the chunks that the last read() needed and the piece lacks, or all that it lacks.
  [[nodiscard]] ChunkSet wanted(bool is_everything) const;

  struct Needs;

 private:
  // Returns the damage, if two reads find some. A lacking chunk is none.
  std::optional<Error> try_reading(bool uses_piece, const Open& rest);

  std::optional<Checkpoint> piece_;
  Open reopen_;
  const RestoreFunction& attempt_;
  bool is_done_ = false;
  Tree tree_;  // as it was last read
  std::shared_ptr<Needs> needs_;
  std::optional<Error> damage_of_piece_;
  std::optional<Error> failure_;
};

}  // namespace tensorferry
