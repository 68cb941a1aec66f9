#include "format/hf/wrappers.h"

#include <set>

#include "core/error.h"
#include "core/knowledge.h"
#include "core/text.h"

namespace tensorferry {

std::string without_wrappers(std::string_view name, bool is_bold) {
  // Most names have no wrapper, and a tree may have 100,000.
  if (!name.starts_with('_') && name.find("._") == std::string_view::npos &&
      name.find("module") == std::string_view::npos && !name.starts_with("pretrained"))
    return std::string(name);
  std::string plain;
  for (const std::string& key : split(name, '.')) {
    const bool wraps =
        is_known("wrappers", key) || ((is_bold || plain.empty()) && is_known("outer_wrappers", key));
    if (!wraps) plain += key + ".";
  }
  return plain.empty() ? std::string(name) : plain.substr(0, plain.size() - 1);
}

Findings remove_wrappers(Tree& tree, bool has_recipe) {
  Findings findings;
  for (Leaf& leaf : tree) {
    if (leaf.path.size() != 1) continue;
    std::string& name = leaf.path[0].text;
    std::string plain = without_wrappers(name, has_recipe);
    if (plain == name) continue;
    if (findings.notes.empty())
      findings.notes.push_back(
          fmt::format("PyTorch's wrappers are removed from names such as {}", printable(name)));
    name = std::move(plain);
  }
  std::set<Path> seen;
  for (std::size_t i = 0; i < tree.size() && !findings.notes.empty(); ++i) {
    if (!seen.insert(tree[i].path).second)
      throw mismatch("it holds {} twice, under different wrappers of PyTorch's", printable(tree[i].path));
  }
  return findings;
}

}  // namespace tensorferry
