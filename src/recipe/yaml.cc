#include "recipe/yaml.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "recipe/suggest.h"

namespace tensorferry {
namespace {

// Aliases let a short file stand for an endless one.
constexpr int kMaxDepth = 32;
constexpr int kMaxNodes = 100'000;

struct Converter {
  const std::string& file;
  int nodes = 0;

  Yaml convert(const YAML::Node& node, int line, int depth) {
    Yaml result{.where = fmt::format("{}:{}", file, std::max(line, 0) + 1)};
    if (depth > kMaxDepth || ++nodes > kMaxNodes) throw result.error("the file is too large or too deep");
    if (node.IsSequence()) {
      result.kind = Yaml::Kind::kList;
      for (const YAML::Node& item : node)
        result.children.push_back(convert(item, item.Mark().line, depth + 1));
    } else if (node.IsMap()) {
      result.kind = Yaml::Kind::kMap;
      std::set<std::string> keys;
      for (const auto& entry : node) {
        Yaml& child = result.children.emplace_back(convert(entry.second, entry.first.Mark().line, depth + 1));
        if (!entry.first.IsScalar())
          throw child.error("a key must be a word; put quotes around text with braces");
        child.key = entry.first.Scalar();
        if (!keys.insert(child.key).second) {
          throw child.error(fmt::format("`{}` is given twice", printable(child.key)));
        }
      }
    } else {
      result.kind = node.Tag() == "!" ? Yaml::Kind::kQuoted : Yaml::Kind::kPlain;
      result.scalar = node.IsNull() ? "null" : node.Scalar();
    }
    return result;
  }
};

}  // namespace

Error Yaml::error(std::string_view message) const { return invalid("{}: {}", where, message); }

const std::string& Yaml::text() const {
  if (kind == Kind::kList) throw error("expected one value, not a list");
  if (kind == Kind::kMap)
    throw error("expected one value, not keys; quote text that starts with { or holds :");
  return scalar;
}

std::span<const Yaml> Yaml::items() const {
  if (kind == Kind::kMap) throw error("expected a list, whose items start with `- `");
  return kind == Kind::kList ? std::span(children) : std::span(this, 1);
}

std::span<const Yaml> Yaml::entries() const {
  if (kind != Kind::kMap) throw error("expected lines of `key: value`");
  return children;
}

void Yaml::allow_only(std::initializer_list<std::string_view> keys) const {
  for (const Yaml& entry : entries()) {
    if (std::ranges::count(keys, entry.key) > 0) continue;
    const std::vector<std::string> known(keys.begin(), keys.end());
    throw entry.error(fmt::format("unknown key `{}`; {}", printable(entry.key), suggest(entry.key, known)));
  }
}

const Yaml* Yaml::find(std::string_view name) const {
  const auto found = std::ranges::find(entries(), name, &Yaml::key);
  return found == entries().end() ? nullptr : &*found;
}

const Yaml& Yaml::at(std::string_view name) const {
  if (const Yaml* found = find(name)) return *found;
  throw error(fmt::format("`{}` is missing", name));
}

std::span<const Yaml> Yaml::items(std::string_view name) const {
  const Yaml* found = find(name);
  return found != nullptr ? found->items() : std::span<const Yaml>();
}

std::span<const Yaml> Yaml::entries(std::string_view name) const {
  const Yaml* found = find(name);
  return found != nullptr ? found->entries() : std::span<const Yaml>();
}

Yaml parse_yaml(std::string_view text, const std::string& file) {
  try {
    const std::vector<YAML::Node> documents = YAML::LoadAll(std::string(text));
    if (documents.empty()) throw invalid("{}:1: the file is empty", file);
    for (const YAML::Node& extra : std::span(documents).subspan(1)) {
      if (!extra.IsNull()) throw invalid("{}:{}: a second document starts here", file, extra.Mark().line + 1);
    }
    return Converter{file}.convert(documents[0], documents[0].Mark().line, 0);
  } catch (const YAML::Exception& error) {
    throw invalid("{}:{}: this is not YAML: {}", file, error.mark.line + 1, printable(error.msg));
  }
}

}  // namespace tensorferry
