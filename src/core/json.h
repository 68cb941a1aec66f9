// JSON for small documents and for output. Large metadata is read with simdjson instead.
#pragma once
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace tensorferry {

// Parses `text`, and accepts NaN and Infinity as Python writes them. Throws Error for a syntax error, for too
// deep nesting and for too many values. The message starts with `file`, which the caller has escaped.
[[nodiscard]] nlohmann::json parse_json(std::string_view text, std::string_view file);

// Returns `value` on one line and in ASCII, so that it is safe for a terminal too.
[[nodiscard]] std::string dump_json(const nlohmann::json& value);

// Returns `value` for a file that Python reads: NaN and Infinity stay, where dump_json() writes null.
[[nodiscard]] std::string dump_python_json(nlohmann::json value, int indent = -1);

// Returns `text` as a JSON string.
[[nodiscard]] std::string json_string(std::string_view text);

}  // namespace tensorferry
