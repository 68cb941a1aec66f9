// Encodes and decodes Sidecar::chunks, which binds each chunk of an item to its place. It has an entry for
// each array, in the order of _METADATA, with commas between them. An entry is the CRC-32C of the array's
// zarr metadata and then that of each chunk, in eight hex digits each. Eight dashes stand for a chunk that a
// local piece lacks.
#pragma once
#include "format/sidecar.h"
#include "format/zarr/array.h"

namespace tensorferry::orbax {

void append_checksums(std::string& chunks, std::string_view metadata,
                      std::span<const std::optional<std::uint32_t>> crcs);

// The entries of one sidecar, which are decoded only on demand. Safe to use from several threads at once.
class ChunkChecksums {
 public:
  // `sidecar`, which was read from `file`, must outlive this object. Throws Error unless it has `arrays`
  // entries.
  ChunkChecksums(const Sidecar& sidecar, Location file, std::size_t arrays);

  // Returns the number of arrays and chunks, counting those that a local piece lacks.
  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] bool has_metadata(std::size_t array, std::string_view metadata) const;
  // Fills in the entries of `crcs` that are not set. Throws Error unless the array has that many chunks.
  void fill(std::size_t array, zarr::Checksums& crcs) const;

 private:
  [[nodiscard]] Error misfit() const;
  [[nodiscard]] std::optional<std::uint32_t> word(std::size_t array, std::size_t index) const;

  Location file_;
  std::vector<std::string_view> entries_;
};

}  // namespace tensorferry::orbax
