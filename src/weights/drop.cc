#include "weights/drop.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "maxtext/paths.h"

namespace tensorferry {
namespace {

// Puts a dot around each key.
std::string dotted(const std::string& name) {
  std::string text = "." + name + (name.ends_with('.') || name.ends_with('/') ? "" : ".");
  std::ranges::replace(text, '/', '.');
  return text;
}

std::string drop_reason(const std::string& pattern) { return "--drop " + printable(shell_word(pattern)); }

}  // namespace

std::vector<LeftOut> drop_tensors(Tree& tree, const std::vector<std::string>& patterns) {
  std::vector<LeftOut> dropped;
  for (const std::string& pattern : patterns) {
    const std::string anywhere = "*" + dotted(pattern) + "*";
    const auto is_named = [&](const Leaf& leaf) { return fits(dotted(join(leaf.path)), anywhere); };
    for (const Leaf& leaf : tree) {
      if (is_named(leaf)) dropped.push_back({join(leaf.path), drop_reason(pattern)});
    }
    std::erase_if(tree, is_named);
  }
  return dropped;
}

std::vector<LeftOut> leave_out_optimizer(Tree& tree, const std::string& reason) {
  std::vector<LeftOut> left_out;
  std::erase_if(tree, [&](const Leaf& leaf) {
    if (!is_optimizer_state(leaf.path)) return false;
    left_out.push_back({join(leaf.path), reason});
    return true;
  });
  return left_out;
}

void require_dropped(const std::vector<LeftOut>& left_out, const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) {
    const auto is_named = [&](const LeftOut& leaf) {
      return leaf.reason.starts_with("--drop ") && fits(dotted(leaf.name), "*" + dotted(pattern) + "*");
    };
    if (std::ranges::none_of(left_out, is_named))
      throw advise(invalid("{} names no tensor", drop_reason(pattern)), {},
                   "`tensorferry inspect` lists the names");
  }
}

}  // namespace tensorferry
