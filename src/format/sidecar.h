// tensorferry.json: checksums for what the formats leave bare, and what the way back needs to know.
#pragma once
#include "format/checkpoint.h"

namespace tensorferry {

inline constexpr const char* kSidecarFile = "tensorferry.json";

struct Sidecar {
  struct File {
    std::int64_t size = 0;
    std::int64_t head_size = 0;  // a safetensors header, or all of a metadata file
    std::uint32_t head_crc = 0;
    std::vector<std::int64_t> slab_elements;  // of each tensor, in the order of their data
    std::vector<std::uint32_t> slab_crcs;
  };

  Provenance model;
  std::map<std::string, File> files;

  void record(const std::string& name, std::string_view content);

  // The record of the file that has this size and head. Null if there is none, or if the sizes show that
  // another tool has replaced the file. Throws Error if only the checksum differs.
  const File* verify(const std::string& name, const Location& file, std::int64_t size,
                     std::string_view head) const;
};

[[nodiscard]] std::string encode_sidecar(const Sidecar& sidecar);

// An empty one if there is no such file.
[[nodiscard]] Sidecar read_sidecar(const Location& file);

}  // namespace tensorferry
