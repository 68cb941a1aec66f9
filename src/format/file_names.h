// The names that each format gives its own files.
#pragma once
#include <string_view>

namespace tensorferry {

namespace ocdbt {
inline constexpr const char* kManifestFile = "manifest.ocdbt";
}  // namespace ocdbt

namespace orbax {
inline constexpr const char* kTreeFile = "_METADATA";
inline constexpr const char* kStringsFile = "_strings.json";
inline constexpr const char* kShardingFile = "_sharding";
inline constexpr const char* kArrayMetadataFile = "array_metadatas/process_0";
inline constexpr const char* kAggregateFile = "checkpoint";
inline constexpr const char* kStepFile = "_CHECKPOINT_METADATA";
}  // namespace orbax

namespace safetensors {
inline constexpr std::string_view kSuffix = ".safetensors";
inline constexpr std::string_view kIndexSuffix = ".safetensors.index.json";
inline constexpr const char* kSingleFile = "model.safetensors";
inline constexpr const char* kAdapterFile = "adapter_model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

[[nodiscard]] inline bool is_weights_file(std::string_view name) {
  return name.ends_with(kSuffix) || name.ends_with(kIndexSuffix);
}
}  // namespace safetensors

}  // namespace tensorferry
