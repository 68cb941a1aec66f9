// The sidecar, tensorferry.json, records which files a save consists of, their checksums, and what converting
// back needs to know.
#pragma once
#include "format/checkpoint.h"
#include "store/extent.h"

namespace tensorferry {

inline constexpr const char* kSidecarFile = "tensorferry.json";

// In an item's sidecar, the name of a file of the step starts with this.
inline constexpr std::string_view kInStep = "../";

struct Sidecar {
  static constexpr int kVersion = 2;

  struct File {
    std::int64_t size = 0;
    // The bytes that `head_crc` covers: a safetensors header, nothing of an OCDBT file, all of any other.
    std::int64_t head_size = 0;
    std::uint32_t head_crc = 0;
    std::vector<std::int64_t> slab_elements;  // the slab size of each tensor, in the order of their data
    std::vector<std::uint32_t> slab_crcs;

    // Both throw Error, which names `file`, unless it has what was recorded.
    void require_size(const Location& file, std::int64_t found) const;
    void require_crc(const Location& file, std::uint32_t found) const;
  };

  Provenance model;
  // Names are relative to the sidecar's folder, and lead no further out than kInStep. Commit markers, chunks
  // that are files of their own, and the sidecar itself are not listed.
  std::map<std::string, File> files;
  std::string id;          // the id of the save that wrote an Orbax item
  std::string chunks;      // see orbax/chunk_checksums.h
  int version = kVersion;  // 0 if there is no sidecar

  void record(const std::string& name, std::string_view content);

  // Returns null if the file is not listed.
  [[nodiscard]] const File* find(const std::string& name) const;
  // Returns whether the list is complete, so that an unlisted file is no part of the save. Version 1 lists
  // only some.
  [[nodiscard]] bool is_complete() const { return version >= 2; }

  // Returns the verified content of `file`, which is listed as `name`. Throws Error if it is absent or
  // differs. For a file that is not listed, returns nullopt if it is absent or the list is complete.
  [[nodiscard]] std::optional<std::string> read(const std::string& name, const Location& file,
                                                std::int64_t limit) const;
};

// Returns all of `file`. Throws Error unless it exists with the recorded size.
[[nodiscard]] Extent recorded_file(const Location& file, const Sidecar::File& record);

[[nodiscard]] std::string encode_sidecar(const Sidecar& sidecar);

// Returns an empty sidecar of version 0 if there is no such file.
[[nodiscard]] Sidecar read_sidecar(const Location& file);

}  // namespace tensorferry
