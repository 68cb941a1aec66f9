#include "engine/chunk_cursors.h"

#include "core/stop.h"
#include "engine/rounded.h"
#include "view/gather.h"

namespace tensorferry {

// A reader that outlasts gather(), whose finish() it ignores.
class ChunkCursors::Cursor final : public ChunkReader {
 public:
  explicit Cursor(ChunkId id) : id_(std::move(id)), reader_(id_.first->open(id_.second)) {}

  void expect(std::int64_t offset, std::int64_t length) override {
    rewind_for(offset);
    reader_->expect(offset, length);
  }

  void read(std::int64_t offset, MutableBytes out) override {
    rewind_for(offset);
    // A long read goes in parts, so that a stop does not wait for all of it.
    for (std::int64_t done = 0; done < std::ssize(out); done += kPartBytes) {
      StopScope::throw_if_stopped();
      reader_->read(offset + done, out.subspan(done, std::min(kPartBytes, std::ssize(out) - done)));
    }
    end_ = offset + std::ssize(out);
  }

  void verify() { reader_->finish(); }

 private:
  static constexpr std::int64_t kPartBytes = 16 * kMiB;

  void rewind_for(std::int64_t offset) {
    if (offset >= end_) return;
    verify();
    reader_ = id_.first->open(id_.second);
    end_ = 0;
  }

  ChunkId id_;
  std::unique_ptr<ChunkReader> reader_;
  std::int64_t end_ = 0;
};

ChunkCursors::ChunkCursors() = default;
ChunkCursors::~ChunkCursors() = default;

std::vector<Rounded> ChunkCursors::fill(const std::vector<Request>& requests) {
  std::map<ChunkId, Transfers> by_chunk;
  std::vector<Tensor> tensors;
  for (const Request& request : requests) {
    Transfers transfers;
    lower(request.leaf->tensor, request.box, request.box.shape, 0, transfers);
    for (Transfer& transfer : transfers) {
      transfer.buffer = request.buffer.data();
      transfer.tag = tensors.size();
      by_chunk[{transfer.source, transfer.chunk}].push_back(std::move(transfer));
    }
    tensors.push_back(request.leaf->tensor);
  }
  std::erase_if(open_, [&](const auto& entry) {
    if (by_chunk.contains(entry.first)) return false;
    entry.second->verify();
    return true;
  });

  std::vector<std::byte> window(4 * kWindowBytes);
  std::vector<Loss> losses(requests.size());
  for (auto& [id, transfers] : by_chunk) {
    std::unique_ptr<Cursor>& cursor = open_[id];
    if (!cursor) cursor = std::make_unique<Cursor>(id);
    gather(transfers, *cursor, window);
    for (const Transfer& transfer : transfers) losses[transfer.tag] += transfer.loss;
    // Each open chunk holds a decoder, and perhaps a download.
    if (constexpr std::size_t kMostOpen = 4; open_.size() > kMostOpen) {
      cursor->verify();
      open_.erase(id);
    }
  }
  return rounded_of(tensors, losses, [&](std::size_t i) { return join(requests[i].leaf->path); });
}

void ChunkCursors::finish() {
  for (const auto& [id, cursor] : open_) cursor->verify();
  open_.clear();
}

}  // namespace tensorferry
