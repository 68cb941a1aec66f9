// Reads and changes config.json. In a model with towers, the text model's fields are under `text_config`.
//
// A config is a plain Value, and each function that changes one returns a copy. The weights beside it are
// read by format/safetensors/. quantized.h dequantizes them as the config's quantization_config says.
#pragma once
#include <optional>

#include "core/dtype.h"
#include "core/value.h"
#include "store/store.h"

namespace tensorferry {

// Parses JSON as Python writes it, with NaN and Infinity. `name` is for errors.
[[nodiscard]] Value parse_config(const std::string& text, const std::string& name);
// Returns the text of a config file without a byte order mark, which transformers refuses.
[[nodiscard]] std::string read_config(const Location& file);
[[nodiscard]] Value load_config(const Location& file);
[[nodiscard]] std::string config_text(const Value& config);

// Returns the text model's fields, with `defaults` for those that are absent. A null is not absent. Throws
// Error for a field that is text where its default is a number, and the like.
[[nodiscard]] Value text_fields(const Value& config, const Value::Map& defaults);

[[nodiscard]] Value with_text_fields(const Value& config, const Value::Map& changes);

// Returns the config that the text model would have if it were saved without the towers.
[[nodiscard]] Value text_model_alone(const Value& config);

[[nodiscard]] Value quantization_of(const Value& config);
[[nodiscard]] Value without_quantization(const Value& config);

[[nodiscard]] std::optional<DType> stated_dtype(const Value& config);
// Changes every field that states the dtype, in the spelling that it has.
[[nodiscard]] Value with_dtype(const Value& config, DType dtype);

}  // namespace tensorferry
