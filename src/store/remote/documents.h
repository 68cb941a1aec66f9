// Reads JSON and XML that may hold secrets or have any shape: nothing here throws or quotes them.
#pragma once
#include <nlohmann/json.hpp>
#include <pugixml.hpp>

#include "core/json.h"
#include "core/text.h"
#include "tensorferry/error.h"

namespace tensorferry::remote {

using Json = nlohmann::json;

// Returns null if `text` is malformed.
[[nodiscard]] inline Json json_in(std::string_view text) try {
  return parse_json(text, "");
} catch (const Error&) {
  return {};
}

inline const Json kNullJson;

// Returns null if there is no such field.
[[nodiscard]] inline const Json& field_at(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? kNullJson : *found;
}

// Returns an empty string unless the field is a string.
[[nodiscard]] inline std::string text_at(const Json& object, const char* key) {
  const Json& value = field_at(object, key);
  return value.is_string() ? value.get<std::string>() : "";
}

// Google writes its large numbers as strings.
[[nodiscard]] inline std::optional<std::int64_t> count_at(const Json& object, const char* key) {
  const Json& value = field_at(object, key);
  return parse_index(value.is_number() ? value.dump() : text_at(object, key));
}

// Returns an empty document if `text` is malformed. S3 sends blanks before the XML, to keep a slow request
// alive.
[[nodiscard]] inline pugi::xml_document xml_in(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  pugi::xml_document document;
  if (!document.load_buffer(text.data(), text.size(), pugi::parse_default, pugi::encoding_utf8))
    document.reset();
  return document;
}

// Returns the first element of that name, at any depth.
[[nodiscard]] inline pugi::xml_node element_in(const pugi::xml_document& document, std::string_view name) {
  return document.find_node([&](const pugi::xml_node& node) { return node.name() == name; });
}

}  // namespace tensorferry::remote
