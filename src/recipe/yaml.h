// A YAML document as plain data that remembers its lines, with accessors whose errors name them.
#pragma once
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/error.h"

namespace tensorferry {

struct Yaml {
  enum class Kind : std::uint8_t { kPlain, kQuoted, kList, kMap };

  Kind kind = Kind::kPlain;
  std::string where;  // "file:line"
  std::string key;    // its key in the parent map
  std::string scalar;
  std::vector<Yaml> children;

  // Each throws Error if the node is of another kind. A scalar counts as a list of one.
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] std::span<const Yaml> items() const;
  [[nodiscard]] std::span<const Yaml> entries() const;

  void allow_only(std::initializer_list<std::string_view> keys) const;
  // If the map lacks the key, find() returns null and at() throws Error.
  [[nodiscard]] const Yaml* find(std::string_view name) const;
  [[nodiscard]] const Yaml& at(std::string_view name) const;
  // These return an empty span if the map lacks the key.
  [[nodiscard]] std::span<const Yaml> items(std::string_view name) const;
  [[nodiscard]] std::span<const Yaml> entries(std::string_view name) const;

  [[nodiscard]] Error error(std::string_view message) const;
};

// Throws Error, which starts with `where`, if a recipe has more of `what` than its limit.
void require_at_most(std::int64_t count, std::int64_t limit, std::string_view what, const std::string& where);

// Throws Error for bad syntax, a repeated key, a second document and a text past the limits.
[[nodiscard]] Yaml parse_yaml(std::string_view text, const std::string& file);

}  // namespace tensorferry
