// Says what the transformers class that a config names needs besides the text model.
#pragma once
#include "core/knowledge.h"
#include "core/value.h"

namespace tensorferry {

// Returns an empty text if `config` names no class.
[[nodiscard]] inline std::string class_of(const Value& config) {
  const Value classes = config["architectures"];
  return classes.list().empty() ? "" : classes.list().front().plain();
}

[[nodiscard]] inline bool class_needs_tower(const Value& config) {
  const bool has_tower =
      config["vision_config"].is_true() || config["thinker_config"]["vision_config"].is_true();
  return has_tower && is_known("multimodal_classes", class_of(config));
}

}  // namespace tensorferry
