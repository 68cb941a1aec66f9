// The files that make a folder of weights into a model: config, tokenizer, chat template, licence.
#pragma once
#include "format/checkpoint.h"

namespace tensorferry {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kTemplateFolder = "additional_chat_templates";

// Holds the model files of a tree that transformers cannot load, so that nothing takes it for one that it
// can.
inline constexpr const char* kCarriedFolder = "huggingface";

[[nodiscard]] bool is_model_file(std::string_view name);

// Those that `folder` holds. None, if there is no such folder.
[[nodiscard]] ModelFiles find_model_files(const Location& folder);

}  // namespace tensorferry
