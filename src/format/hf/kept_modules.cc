#include "format/hf/kept_modules.h"

#include <algorithm>
#include <cctype>

#include "core/text.h"

namespace tensorferry {
namespace {

// A tied model has this module, though its files do not show it.
constexpr const char* kHeadModule = "lm_head";
constexpr char kAnyNumber = '\0';

// Returns ".a.b.c." for a module, without the keys under which a class holds the text model. All but the
// first `numbers` of its numbers become kAnyNumber.
std::string outline_of(const std::string& module, int numbers) {
  std::string outline = ".";
  for (const std::string& key : split(module, '.')) {
    if (outline == "." && is_among(key, {"model", "language_model", "thinker"})) continue;
    outline += (parse_index(key) && numbers-- <= 0 ? std::string(1, kAnyNumber) : key) + ".";
  }
  return outline;
}

// Returns the shortest beginning of `outline` that is no part of one of `taken`, or an empty text.
std::string free_beginning(const std::string& outline, const std::set<std::string>& taken) {
  for (std::size_t end = outline.find('.', 1); end != std::string::npos; end = outline.find('.', end + 1)) {
    std::string start = outline.substr(0, end + 1);
    if (std::ranges::none_of(taken,
                             [&](const std::string& other) { return other.find(start) != other.npos; }))
      return start;
  }
  return {};
}

std::string pattern_for(const std::string& outline) {
  std::string pattern = R"(re:(.*\.)?)";
  for (const char c : outline.substr(1, outline.size() - 2)) {
    const bool is_special = std::ispunct(static_cast<unsigned char>(c)) != 0 && c != '_';
    pattern += c == kAnyNumber ? R"(\d+)" : std::string(is_special ? "\\" : "") + c;
  }
  return pattern + R"((\..*)?$)";
}

}  // namespace

KeptModules modules_of(const Tree& tree, const std::function<bool(const std::string&)>& is_quantized) {
  KeptModules modules{.kept = {kHeadModule}};
  for (const Leaf& leaf : tree) {
    const std::string name = join(leaf.path);
    const std::size_t dot = name.rfind('.');
    if (!leaf.tensor || leaf.tensor.rank() < 2 || dot == std::string::npos) continue;
    (is_quantized(name) ? modules.quantized : modules.kept).insert(name.substr(0, dot));
  }
  // A module may have a table of its own beside the layers that are quantized, and is then no linear layer.
  std::erase_if(modules.kept, [&](const std::string& module) {
    const auto inner = modules.quantized.lower_bound(module + ".");
    return modules.quantized.contains(module) ||
           (inner != modules.quantized.end() && inner->starts_with(module + "."));
  });
  return modules;
}

Value::List modules_to_not_convert(const KeptModules& modules) {
  std::vector<std::string> names(modules.kept.begin(), modules.kept.end());
  std::ranges::sort(names, natural_less);
  return {names.begin(), names.end()};
}

Value::List ignored_modules(const KeptModules& modules) {
  // The first set has every number replaced, and the second keeps the layer's.
  std::array<std::set<std::string>, 2> taken;
  for (const std::string& module : modules.quantized) {
    for (const int numbers : {0, 1}) taken.at(numbers).insert(outline_of(module, numbers));
  }
  const bool is_wrapped = !std::ranges::all_of(
      modules.quantized, [](const std::string& module) { return module.starts_with("model.layers."); });
  std::set<std::string> entries{kHeadModule};
  for (const std::string& module : modules.kept) {
    std::string start = free_beginning(outline_of(module, 0), taken[0]);
    if (start.empty()) start = free_beginning(outline_of(module, 1), taken[1]);
    const bool is_plain = !is_wrapped && std::ranges::count(outline_of(module, 0), '.') == 2;
    entries.insert(start.empty() || is_plain ? module : pattern_for(start));
  }
  return {entries.begin(), entries.end()};
}

}  // namespace tensorferry
