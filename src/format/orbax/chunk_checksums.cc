#include "format/orbax/chunk_checksums.h"

#include <fmt/format.h>

#include <charconv>

#include "core/error.h"
#include "kernel/checksum.h"

namespace tensorferry::orbax {
namespace {

constexpr std::string_view kLackedChunk = "--------";
constexpr std::size_t kCrcDigits = kLackedChunk.size();

}  // namespace

void append_checksums(std::string& chunks, std::string_view metadata,
                      std::span<const std::optional<std::uint32_t>> crcs) {
  chunks += fmt::format("{}{:08x}", chunks.empty() ? "" : ",", crc32c(bytes_of(metadata)));
  for (const std::optional<std::uint32_t>& crc : crcs)
    chunks += crc ? fmt::format("{:08x}", *crc) : std::string(kLackedChunk);
}

ChunkChecksums::ChunkChecksums(const Sidecar& sidecar, Location file, std::size_t arrays)
    : file_(std::move(file)) {
  const std::string_view text = sidecar.chunks;
  for (std::size_t start = 0; start < text.size() && entries_.size() <= arrays;) {
    entries_.push_back(text.substr(start, text.find(',', start) - start));
    if (entries_.back().size() < kCrcDigits) throw misfit();
    start += entries_.back().size() + 1;
  }
  if (entries_.size() != arrays) throw misfit();
}

std::int64_t ChunkChecksums::count() const {
  std::size_t digits = 0;
  for (const std::string_view entry : entries_) digits += entry.size();
  return static_cast<std::int64_t>(digits / kCrcDigits);
}

bool ChunkChecksums::has_metadata(std::size_t array, std::string_view metadata) const {
  return word(array, 0) == crc32c(bytes_of(metadata));
}

void ChunkChecksums::fill(std::size_t array, zarr::Checksums& crcs) const {
  if (entries_[array].size() != (crcs.size() + 1) * kCrcDigits) throw misfit();
  for (std::size_t chunk = 0; chunk < crcs.size(); ++chunk) {
    if (!crcs[chunk]) crcs[chunk] = word(array, chunk + 1);
  }
}

Error ChunkChecksums::misfit() const { return damaged("{} does not fit the item's arrays", file_.shown()); }

std::optional<std::uint32_t> ChunkChecksums::word(std::size_t array, std::size_t index) const {
  const std::string_view digits = entries_[array].substr(index * kCrcDigits, kCrcDigits);
  if (digits == kLackedChunk) return std::nullopt;
  std::uint32_t crc = 0;
  const char* end = digits.data() + digits.size();
  if (std::from_chars(digits.data(), end, crc, 16).ptr != end) throw misfit();
  return crc;
}

}  // namespace tensorferry::orbax
