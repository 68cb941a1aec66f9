// Opens one safetensors file, or a folder of shards.
#pragma once
#include "format/checkpoint.h"

namespace tensorferry::safetensors {

inline constexpr std::string_view kSuffix = ".safetensors";
inline constexpr std::string_view kIndexSuffix = ".safetensors.index.json";
inline constexpr const char* kSingleFile = "model.safetensors";
inline constexpr const char* kAdapterFile = "adapter_model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

[[nodiscard]] inline bool is_weights_file(std::string_view name) {
  return name.ends_with(kSuffix) || name.ends_with(kIndexSuffix);
}

// The sidecar of a file that was written on its own.
[[nodiscard]] std::string sidecar_beside(std::string_view name);

[[nodiscard]] Checkpoint open_file(const Location& file);

// The folder holds at least one weights file.
[[nodiscard]] Checkpoint open_folder(const Location& folder);

}  // namespace tensorferry::safetensors
