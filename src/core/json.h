// JSON for small documents and for output. Large metadata is read with simdjson instead.
#pragma once
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace tensorferry {

// Throws Error that starts with `file`, which is already escaped, and gives the line and column.
[[nodiscard]] nlohmann::json parse_json(std::string_view text, std::string_view file);

// On one line and in ASCII, so that it is safe for a terminal too.
[[nodiscard]] std::string dump_json(const nlohmann::json& value);

// `text` as a JSON string.
[[nodiscard]] std::string json_string(std::string_view text);

}  // namespace tensorferry
