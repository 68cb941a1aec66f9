#include "engine/chunk_cursors.h"

#include "core/stop.h"
#include "engine/downloads.h"
#include "engine/rounded.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

// Each open chunk holds a decoder, and perhaps a download.
constexpr std::size_t kMostOpen = 4;

}  // namespace

// The download of one chunk over several connections, ahead of its reader.
class ChunkDownload {
 public:
  explicit ChunkDownload(DownloadPlan plan)
      : plan_(std::move(plan)),
        downloads_(plan_,
                   {[this](const std::function<void()>& work) { run_thread(work); }, [](std::uint32_t) {}}),
        lease_(downloads_, 0) {}
  ChunkDownload(const ChunkDownload&) = delete;
  ~ChunkDownload() { is_stopped_ = true; }

  [[nodiscard]] Downloads::Lease& lease() { return lease_; }

 private:
  void run_thread(const std::function<void()>& work) const try {
    const StopScope on_stop(&is_stopped_);
    work();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // The lease throws it to the reader.
  }

  std::atomic<bool> is_stopped_ = false;
  DownloadPlan plan_;
  Downloads downloads_;
  Downloads::Lease lease_;
};

// A reader that outlasts gather(), whose finish() it ignores.
class ChunkCursors::Cursor final : public ChunkReader {
 public:
  Cursor(ChunkId id, std::int64_t download_bytes) : id_(std::move(id)), download_bytes_(download_bytes) {
    open();
  }

  [[nodiscard]] std::int64_t download_bytes() const { return download_bytes_; }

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
    open();
  }

  void open() {
    reader_.reset();
    download_.reset();
    std::optional<Downloads::Scope> scope;
    // Of a chunk with random access, the requests may want only a part.
    if (id_.first->access() != Source::Access::kRandom) {
      DownloadPlan plan = plan_download(id_, download_bytes_);
      if (!plan.reads.empty()) scope.emplace(download_.emplace(std::move(plan)).lease());
    }
    reader_ = id_.first->open(id_.second);
    end_ = 0;
  }

  ChunkId id_;
  std::int64_t download_bytes_;
  std::optional<ChunkDownload> download_;
  std::unique_ptr<ChunkReader> reader_;
  std::int64_t end_ = 0;
};

ChunkCursors::ChunkCursors(const Resources& resources)
    : download_bytes_(budget_of(resources).buffer_bytes * 3 / 4) {}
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
    if (!open_.contains(id)) {
      // The chunks of these requests share the memory evenly, as far as those that are open have left any.
      std::int64_t unused = download_bytes_;
      for (const auto& [other, cursor] : open_) unused -= cursor->download_bytes();
      const auto sharers = static_cast<std::int64_t>(std::min(by_chunk.size(), kMostOpen + 1));
      open_.emplace(id, std::make_unique<Cursor>(id, std::min(download_bytes_ / sharers, unused)));
    }
    const std::unique_ptr<Cursor>& cursor = open_.at(id);
    gather(transfers, *cursor, window);
    for (const Transfer& transfer : transfers) losses[transfer.tag] += transfer.loss;
    if (open_.size() > kMostOpen) {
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
