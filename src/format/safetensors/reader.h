// Opens one safetensors file, or a folder of shards.
//
// The reader finds the shards from the index or from their names, decodes each header (header.h), and makes
// each tensor a flat_array() over its bytes. If a sidecar lists the shards, reads verify its checksums.
// writer.h writes the shards, the index and that sidecar.
#pragma once
#include "format/checkpoint.h"
#include "format/file_names.h"

namespace tensorferry::safetensors {

// Returns the name of the sidecar of a file that was written on its own.
[[nodiscard]] std::string sidecar_beside(std::string_view name);

[[nodiscard]] Checkpoint open_file(const Location& file);

// The folder must hold at least one weights file.
[[nodiscard]] Checkpoint open_folder(const Location& folder);

}  // namespace tensorferry::safetensors
