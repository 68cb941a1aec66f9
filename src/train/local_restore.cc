#include "train/local_restore.h"

#include <mutex>

#include "core/error.h"
#include "core/text.h"
#include "train/confirm.h"
#include "view/lower.h"
#include "view/views.h"

namespace tensorferry {

struct LocalRestore::Needs {
  std::mutex mutex;
  ChunkSet beyond_piece;
  std::atomic<bool> is_unmet = false;
};

namespace {

using Needs = LocalRestore::Needs;

// An array of a local piece, which another copy of the same save completes. Either may be null.
class CompletedArray final : public Source {
 public:
  CompletedArray(Tensor own, Tensor rest, std::int64_t first_chunk, std::shared_ptr<Needs> needs)
      : CompletedArray(own ? &source_of(own) : nullptr, rest ? &source_of(rest) : nullptr) {
    tensors_ = {std::move(own), std::move(rest)};
    first_chunk_ = first_chunk;
    needs_ = std::move(needs);
  }

  [[nodiscard]] bool is_in_piece(std::int64_t chunk) const { return own_ != nullptr && own_->has(chunk); }
  [[nodiscard]] std::int64_t number_of(std::int64_t chunk) const { return first_chunk_ + chunk; }

  // Notes that a chunk is needed, and returns the array that has it, or null.
  [[nodiscard]] const Source* need(std::int64_t chunk) const {
    if (is_in_piece(chunk)) return own_;
    const std::scoped_lock lock(needs_->mutex);
    needs_->beyond_piece.insert(number_of(chunk));
    if (has(chunk)) return rest_;
    needs_->is_unmet = true;
    return nullptr;
  }

  [[nodiscard]] Error lack() const {
    return damaged("the local folder lacks a part of {}", printable(name()));
  }

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    const Source* holder = need(chunk);
    if (holder == nullptr) throw lack();
    return holder->open(chunk);
  }

  [[nodiscard]] bool has(std::int64_t chunk) const override {
    return is_in_piece(chunk) || (rest_ != nullptr && rest_->has(chunk));
  }

  [[nodiscard]] bool is_remote() const override {
    return (own_ != nullptr && own_->is_remote()) || (rest_ != nullptr && rest_->is_remote());
  }

  void locate(std::int64_t chunk, std::int64_t offset, std::int64_t length,
              std::vector<Extent>& out) const override {
    if (has(chunk)) (is_in_piece(chunk) ? own_ : rest_)->locate(chunk, offset, length, out);
  }

 private:
  CompletedArray(const Source* own, const Source* rest)
      : Source((own != nullptr ? own : rest)->name(), (own != nullptr ? own : rest)->dtype(),
               (own != nullptr ? own : rest)->grid(), (rest != nullptr ? rest : own)->access()),
        own_(own),
        rest_(rest) {}

  const Source* own_;
  const Source* rest_;
  std::array<Tensor, 2> tensors_;  // they keep the two alive
  std::int64_t first_chunk_ = 0;
  std::shared_ptr<Needs> needs_;
};

IteratorStates completed(const IteratorStates& own, const IteratorStates& rest,
                         const std::shared_ptr<Needs>& needs) {
  const auto read = [own, rest, needs](std::size_t process) {
    for (const IteratorStates* states : {&own, &rest}) {
      if (std::optional<std::string> state = process < states->count ? states->read(process) : std::nullopt)
        return state;
    }
    needs->is_unmet = true;
    throw damaged("the local folder lacks the state of the data iterator of process {}", process);
  };
  return {std::max(own.count, rest.count), read};
}

// At least one of `piece` and `rest` is given.
Checkpoint completed(const Checkpoint* piece, const Checkpoint* rest, const std::shared_ptr<Needs>& needs) {
  Checkpoint result = piece != nullptr ? *piece : *rest;
  result.is_local = true;
  std::map<Path, Tensor> others;
  for (const Leaf& leaf : rest != nullptr ? rest->tree : Tree()) others[leaf.path] = leaf.tensor;
  std::int64_t first_chunk = 0;
  for (Leaf& leaf : result.tree) {
    if (!leaf.tensor) continue;
    const Source& source = source_of(leaf.tensor);
    const std::int64_t chunks = source.grid().size();
    const Tensor& other = others[leaf.path];
    if (other && (other.dtype() != source.dtype() || other.shape() != leaf.tensor.shape() ||
                  source_of(other).grid().cell != source.grid().cell)) {
      throw damaged("{} has other chunks in {} than in the local folder", printable(leaf.path),
                    rest->location.shown());
    }
    leaf.tensor = stored(std::make_shared<CompletedArray>(piece != nullptr ? leaf.tensor : Tensor(), other,
                                                          first_chunk, needs));
    first_chunk += chunks;
  }
  result.step_content.iterators =
      completed(piece != nullptr ? piece->step_content.iterators : IteratorStates(),
                rest != nullptr ? rest->step_content.iterators : IteratorStates(), needs);
  return result;
}

}  // namespace

void require_held(const std::vector<Request>& requests) {
  const CompletedArray* lacking = nullptr;
  for (const auto& [source, chunk] : chunks_to_fill(requests)) {
    const auto* array = dynamic_cast<const CompletedArray*>(source);
    if (array != nullptr && array->need(chunk) == nullptr) lacking = array;
  }
  if (lacking != nullptr) throw lacking->lack();
}

bool is_in_piece(const Source& array, std::int64_t chunk) {
  const auto* completed = dynamic_cast<const CompletedArray*>(&array);
  return completed != nullptr ? completed->is_in_piece(chunk) : array.has(chunk);
}

LocalRestore::LocalRestore(std::optional<Checkpoint> piece, Open reopen, const RestoreFunction& attempt)
    : piece_(std::move(piece)), reopen_(std::move(reopen)), attempt_(attempt) {}

bool LocalRestore::read(const Open& rest) {
  if (is_done_) return true;
  const std::optional<Error> damage = piece_ ? try_reading(/*uses_piece=*/true, rest) : std::nullopt;
  if (piece_ && !damage) return is_done_;
  // If the rest is damaged on its own too, the piece is not to blame.
  if (rest && try_reading(/*uses_piece=*/false, rest)) return false;
  if (damage) drop_piece(*damage);
  return is_done_;
}

void LocalRestore::drop_piece(const Error& damage) {
  damage_of_piece_ = damage;
  piece_.reset();
}

std::optional<Error> LocalRestore::try_reading(bool uses_piece, const Open& rest) {
  int reads = 0;
  std::optional<Error> damage = confirmed_damage([&] {
    if (uses_piece && reads++ > 0) piece_ = reopen_();
    const std::optional<Checkpoint> other = rest ? std::optional(rest()) : std::nullopt;
    needs_ = std::make_shared<Needs>();
    const Checkpoint checkpoint =
        completed(uses_piece ? &piece_.value() : nullptr, other ? &*other : nullptr, needs_);
    tree_ = checkpoint.tree;
    try {
      attempt_(checkpoint);
      is_done_ = true;
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::kDamaged || !needs_->is_unmet) throw;
      failure_ = error;
    }
  });
  if (damage) failure_ = damage;
  return damage;
}

Error LocalRestore::failure() const { return failure_.value_or(damaged("no local copy of it can be read")); }

ChunkSet LocalRestore::wanted(bool is_everything) const {
  if (is_done_ || !needs_) return {};
  ChunkSet chunks = needs_->beyond_piece;
  for (const Leaf& leaf : is_everything ? tree_ : Tree()) {
    const auto* array = leaf.tensor ? dynamic_cast<const CompletedArray*>(&source_of(leaf.tensor)) : nullptr;
    for (std::int64_t chunk = 0; array != nullptr && chunk < array->grid().size(); ++chunk) {
      if (!array->is_in_piece(chunk)) chunks.insert(array->number_of(chunk));
    }
  }
  return chunks;
}

}  // namespace tensorferry
