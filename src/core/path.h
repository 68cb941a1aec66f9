// A Path says where a leaf sits in a tree. A path is a list of keys, never a joined string: keys may hold any
// character.
#pragma once
#include <compare>
#include <string>
#include <string_view>
#include <vector>

#include "core/lists.h"

namespace tensorferry {

// Keys compare by their text alone: formats disagree on whether "0" is a list index or a dict key.
struct Key {
  std::string text;
  bool is_index = false;  // a position in a list or tuple

  friend bool operator==(const Key& a, const Key& b) { return a.text == b.text; }
  friend auto operator<=>(const Key& a, const Key& b) { return a.text <=> b.text; }
};

using Path = std::vector<Key>;

[[nodiscard]] std::string join(const Path& path, char separator = '/');

// Splits a name such as "decoder/layers/mlp" into its keys. A Hugging Face name, with its dots, is one key.
[[nodiscard]] Path parse_path(std::string_view name);

// Returns the joined path, escaped for a message.
[[nodiscard]] std::string printable(const Path& path);

}  // namespace tensorferry
