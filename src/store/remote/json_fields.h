// Reads JSON that may hold secrets or have any shape: nothing here throws or quotes it.
#pragma once
#include <nlohmann/json.hpp>

#include "core/text.h"

namespace tensorferry::remote {

using Json = nlohmann::json;

// Null if there is none.
[[nodiscard]] inline const Json& field_at(const Json& object, const char* key) {
  static const Json none;
  const auto found = object.find(key);
  return found == object.end() ? none : *found;
}

// Empty unless it is a string.
[[nodiscard]] inline std::string text_at(const Json& object, const char* key) {
  const Json& value = field_at(object, key);
  return value.is_string() ? value.get<std::string>() : "";
}

// Google writes its large numbers as strings.
[[nodiscard]] inline std::optional<std::int64_t> count_at(const Json& object, const char* key) {
  const Json& value = field_at(object, key);
  return parse_index(value.is_number() ? value.dump() : text_at(object, key));
}

}  // namespace tensorferry::remote
