#include "core/json.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/knowledge.h"
#include "core/text.h"

namespace tensorferry {
namespace {

constexpr int kMaxJsonDepth = 128;
constexpr std::int64_t kMaxJsonValues = 10'000'000;

// The library has no NaN or Infinity, so these pass through it as strings that start with a NUL.
struct NonFinite {
  std::string_view word;
  double value;

  [[nodiscard]] std::string disguised() const { return '\0' + std::string(word); }
};
constexpr std::array kNonFinite{NonFinite{"NaN", NAN}, NonFinite{"Infinity", INFINITY},
                                NonFinite{"-Infinity", -INFINITY}};

void for_each_scalar(nlohmann::json& value, void (*change)(nlohmann::json&, const NonFinite&)) {
  if (value.is_structured()) {
    for (nlohmann::json& inner : value) for_each_scalar(inner, change);
  } else {
    for (const NonFinite& number : kNonFinite) change(value, number);
  }
}

// Checks the limits before anything is built. Returns `text` with NaN and Infinity disguised, or an empty
// string if it has neither.
std::string screen_json(std::string_view text, std::string_view file) {
  std::string changed;
  std::size_t copied = 0;
  int depth = 0;
  std::int64_t values = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      for (++at; at < text.size() && text[at] != '"';) at += text[at] == '\\' ? 2 : 1;
    } else if (c == '\0') {
      // The library would take it for the end of the text.
      throw damaged("{} is not valid JSON: byte {} is a NUL", file, at);
    } else if (c == ']' || c == '}') {
      --depth;
    } else if (c == '[' || c == '{' || c == ',') {
      if (c != ',' && ++depth > kMaxJsonDepth)
        throw invalid("{} is nested deeper than the limit of {}", file, kMaxJsonDepth);
      if (++values > kMaxJsonValues)
        throw invalid("{} has more than the limit of {}", file, counted(kMaxJsonValues, "value"));
    } else if (c == 'N' || c == 'I' || c == '-') {
      for (const NonFinite& number : kNonFinite) {
        if (!text.substr(at).starts_with(number.word)) continue;
        changed.append(text, copied, at - copied).append(dump_json(number.disguised()));
        copied = at + number.word.size();
        at = copied - 1;
      }
    }
  }
  return copied == 0 ? changed : changed.append(text, copied);
}

}  // namespace

nlohmann::json parse_json(std::string_view text, std::string_view file) try {
  if (is_lfs_pointer(text)) throw lfs_pointer_error(file);
  const std::string changed = screen_json(text, file);
  if (changed.empty()) return nlohmann::json::parse(text);
  nlohmann::json value = nlohmann::json::parse(changed);
  for_each_scalar(value, [](nlohmann::json& scalar, const NonFinite& number) {
    if (scalar.is_string() && scalar == number.disguised()) scalar = number.value;
  });
  return value;
} catch (const nlohmann::json::exception& error) {
  // The library goes on to quote the text, and a link may have led to a file that is private.
  std::string_view what = error.what();
  what = what.substr(0, std::min(what.find("; last read"), what.find(" parsing '")));
  throw damaged("{} is not valid JSON: {}", file, printable(what.substr(what.find(' ') + 1, 300)));
}

std::string dump_json(const nlohmann::json& value) {
  return value.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

std::string dump_python_json(nlohmann::json value, int indent) {
  for_each_scalar(value, [](nlohmann::json& scalar, const NonFinite& number) {
    if (!scalar.is_number_float()) return;
    const double real = scalar;
    if (std::isnan(number.value) ? std::isnan(real) : real == number.value) scalar = number.disguised();
  });
  std::string text = value.dump(indent, ' ', true, nlohmann::json::error_handler_t::replace);
  for (const NonFinite& number : kNonFinite)
    boost::replace_all(text, dump_json(number.disguised()), number.word);
  return text;
}

std::string json_string(std::string_view text) {
  const auto plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  return std::ranges::all_of(text, plain) ? fmt::format("\"{}\"", text) : dump_json(text);
}

}  // namespace tensorferry
