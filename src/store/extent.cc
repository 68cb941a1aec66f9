#include "store/extent.h"

#include <limits>
#include <utility>

#include "core/error.h"
#include "core/knowledge.h"
#include "core/text.h"

namespace tensorferry {
namespace {

thread_local PrefetchScope* innermost_prefetch = nullptr;

}  // namespace

PrefetchScope::PrefetchScope() : outer_(std::exchange(innermost_prefetch, this)) {}

PrefetchScope::~PrefetchScope() { innermost_prefetch = outer_; }

FileRef::FileRef(Location location, const std::optional<Entry>& seen,
                 std::optional<std::int64_t> written_size)
    : location_(std::move(location)),
      size_(seen ? seen->size : -1),
      version_(seen ? seen->version : 0),
      written_size_(written_size) {}

FileRef::FileRef(Location origin, std::shared_ptr<const InputFile> held)
    : location_(std::move(origin)), held_(std::move(held)), size_(std::numeric_limits<std::int64_t>::max()) {}

void FileRef::require(std::int64_t offset, std::int64_t length) const {
  constexpr const char* kCause = "a copy or download did not finish.";
  if (size_ < 0) throw advise(damaged("{} is missing", location_.shown()), kCause);
  const bool is_short = length > size_ - offset || size_ < written_size_.value_or(0);
  if (is_short && !held_ && holds_lfs_pointer(location_)) throw lfs_pointer_error(location_.shown());
  if (length > size_ - offset) {
    throw advise(damaged("{} is truncated: it has {} bytes, and at least {} are needed", location_.shown(),
                         size_, static_cast<std::uint64_t>(offset) + length),
                 kCause);
  }
  if (written_size_ && size_ != *written_size_) {
    throw advise(
        damaged("{} has {} bytes, and was written with {}", location_.shown(), size_, *written_size_),
        "a copy or download did not finish, or the file is from another save.");
  }
}

std::shared_ptr<const InputFile> FileRef::open() const {
  std::shared_ptr<const InputFile> prefetched =
      innermost_prefetch ? innermost_prefetch->open(*this) : nullptr;
  return prefetched ? prefetched : open_in_store();
}

std::shared_ptr<const InputFile> FileRef::open_in_store() const {
  if (held_) return held_;
  require(0, 0);
  return location_.store->open_unchanged(location_.path, {.size = size_, .version = version_});
}

std::string Extent::read(std::int64_t limit) const {
  require();
  if (length > limit) {
    throw invalid("metadata in {} is {} long, and the limit is {}", file->location().shown(),
                  format_bytes(length), format_bytes(limit));
  }
  std::string text;
  text.reserve(length + kReadSlack);
  text.resize(length);
  file->open()->read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

bool holds_lfs_pointer(const Location& file) {
  constexpr std::int64_t kLeastPointerBytes = 40;
  const Entry entry = file.stat().value_or(Entry());
  return !entry.is_folder && entry.size >= kLeastPointerBytes && entry.size <= kMaxPointerBytes &&
         is_lfs_pointer(file.read(kMaxPointerBytes));
}

std::optional<Extent> whole_file(const Location& location) {
  const std::optional<Entry> entry = location.stat();
  if (!entry || entry->is_folder) return std::nullopt;
  return Extent{std::make_shared<FileRef>(location, entry), 0, entry->size};
}

}  // namespace tensorferry
