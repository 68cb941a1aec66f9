// Opens one safetensors file, or a folder of shards.
#pragma once
#include "format/checkpoint.h"
#include "format/file_names.h"

namespace tensorferry::safetensors {

// The sidecar of a file that was written on its own.
[[nodiscard]] std::string sidecar_beside(std::string_view name);

[[nodiscard]] Checkpoint open_file(const Location& file);

// The folder holds at least one weights file.
[[nodiscard]] Checkpoint open_folder(const Location& folder);

}  // namespace tensorferry::safetensors
