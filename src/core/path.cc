#include "core/path.h"

#include "core/text.h"

namespace tensorferry {

std::string join(const Path& path, char separator) {
  std::string name;
  for (const Key& key : path) {
    if (&key != path.data()) name += separator;
    name += key.text;
  }
  return name;
}

Path parse_path(std::string_view name) {
  std::vector<std::string> parts = split(name, '/');
  return mapped(parts, [](std::string& part) { return Key{std::move(part)}; });
}

std::string printable(const Path& path) { return printable(join(path)); }

}  // namespace tensorferry
