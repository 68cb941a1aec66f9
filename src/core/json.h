// JSON for small documents and for output. Large metadata is read with simdjson instead.
#pragma once
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace tensorferry {

// Takes NaN and Infinity too, as Python writes them. Throws Error that starts with `file`, which is already
// escaped, for a syntax error and for too deep or too many values.
[[nodiscard]] nlohmann::json parse_json(std::string_view text, std::string_view file);

// On one line and in ASCII, so that it is safe for a terminal too.
[[nodiscard]] std::string dump_json(const nlohmann::json& value);

// For a file that Python reads: NaN and Infinity stay, where dump_json() writes null.
[[nodiscard]] std::string dump_python_json(nlohmann::json value, int indent = -1);

// `text` as a JSON string.
[[nodiscard]] std::string json_string(std::string_view text);

}  // namespace tensorferry
