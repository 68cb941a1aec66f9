#include "core/knowledge.h"

#include <yaml-cpp/yaml.h>

#include "core/embedded.h"
#include "core/error.h"
#include "core/text.h"

namespace tensorferry {
namespace {

Value value_of_node(const YAML::Node& node) {
  if (node.IsScalar()) return node.Scalar();
  Value::List list;
  Value::Map map;
  for (const auto& child : node) {
    if (node.IsMap()) map[child.first.Scalar()] = value_of_node(child.second);
    if (!node.IsMap()) list.push_back(value_of_node(child));
  }
  return node.IsMap() ? Value(map) : Value(list);
}

bool fits_any(std::string_view name, const Value::List& patterns) {
  return std::ranges::any_of(patterns, [&](const Value& pattern) { return fits(name, *pattern.text()); });
}

bool shows(const Evidence& evidence, const Value& entry) {
  const auto fitting = [&](const char* key) {
    return [patterns = entry[key]](const std::string& name) { return fits_any(name, patterns.list()); };
  };
  const auto all_fit = [&](const char* key, const std::vector<std::string>& names) {
    return entry[key].is_null() || (!names.empty() && std::ranges::all_of(names, fitting(key)));
  };
  const auto is_telling = [&, shape = entry["shape"].plain(),
                           is_named = fitting("tensors")](const Leaf& leaf) {
    if (!leaf.tensor || leaf.path.size() != 1) return false;
    if (shape == "empty" && leaf.tensor.shape() != Shape{0}) return false;
    return (shape != "flat" || leaf.tensor.rank() == 1) && is_named(leaf.path[0].text);
  };
  return all_fit("missing", evidence.missing) && all_fit("surplus", evidence.surplus) &&
         (entry["maker"].is_null() || fitting("maker")(evidence.maker)) &&
         (entry["files"].is_null() || std::ranges::any_of(evidence.files, fitting("files"))) &&
         (entry["tensors"].is_null() ||
          (evidence.tree != nullptr && std::ranges::any_of(*evidence.tree, is_telling)));
}

}  // namespace

const Value::List& known(std::string_view key) {
  // It is never destroyed, since a save may still be running at exit.
  static const Value* const kAll =
      new Value(value_of_node(YAML::Load(std::string(embedded_files().at("sources.yaml")))));
  return kAll->map().find(key)->second.list();
}

bool is_known(std::string_view key, std::string_view name) { return fits_any(name, known(key)); }

std::optional<KnownCause> known_cause(const Evidence& evidence) {
  for (const Value& entry : known("causes")) {
    if (!shows(evidence, entry)) continue;
    return KnownCause{entry["cause"].plain(), entry["fix"].is_null() ? "" : entry["fix"].plain(),
                      entry["unusable"].is_true()};
  }
  return std::nullopt;
}

Error with_known_cause(const Error& error, const Evidence& evidence) {
  const std::optional<KnownCause> found = is_about_input(error) ? known_cause(evidence) : std::nullopt;
  return found ? Error(error.kind(), error.problem(), found->cause, found->fix) : error;
}

Error lfs_pointer_error(std::string_view subject) {
  return advise(damaged("{} is a Git LFS pointer, not the file itself", subject),
                "the repository was cloned without Git LFS.", "git lfs install && git lfs pull");
}

}  // namespace tensorferry
