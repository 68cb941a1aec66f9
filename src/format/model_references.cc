#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/error.h"
#include "core/json.h"
#include "core/lists.h"
#include "core/text.h"
#include "format/model_file_types.h"

namespace tensorferry {
namespace {

// Returns whether `name` is like tokenizer.4.0.0.json, which transformers prefers from that release on.
bool is_versioned_file(std::string_view name) {
  return (name.starts_with("config.") || name.starts_with("tokenizer.")) && name.ends_with(".json");
}

// A class is written "module.Class". With "repository--" in front, its code comes from that repository.
void add_class_modules(const nlohmann::json& classes, std::vector<std::string>& files) {
  if (classes.is_structured()) {
    for (const nlohmann::json& inner : classes) add_class_modules(inner, files);
  } else if (classes.is_string()) {
    const std::vector<std::string> parts = split(classes.get<std::string>(), '.');
    if (parts.size() == 2 && parts[0].find("--") == std::string::npos) files.push_back(parts[0] + ".py");
  }
}

// A processor's config holds the configs of its parts, so the keys count at any depth.
void add_config_references(const nlohmann::json& config, std::vector<std::string>& files) {
  if (!config.is_object()) return;
  for (const auto& [key, value] : config.items()) {
    if (key == "auto_map" || key == "custom_pipelines") {
      add_class_modules(value, files);
    } else if (key == "fast_tokenizer_files" || key == "configuration_files") {
      for (const nlohmann::json& file : value) {
        if (file.is_string() && is_versioned_file(file.get<std::string>()))
          files.push_back(file.get<std::string>());
      }
    } else {
      add_config_references(value, files);
    }
  }
}

// Like transformers, this goes by lines that start with `from .module import` or `import .module`.
std::vector<std::string> relative_imports(std::string_view code) {
  std::vector<std::string> files;
  std::istringstream lines{std::string(code)};
  for (std::string line; std::getline(lines, line);) {
    std::string keyword;
    std::string module;
    std::string next;
    std::istringstream(line) >> keyword >> module >> next;
    const bool imports = keyword == "from" ? next.starts_with("import") : keyword == "import";
    if (imports && module.starts_with('.')) files.push_back(module.substr(1) + ".py");
  }
  return files;
}

// A tokenizer's class lists its files as in `vocab_files_names = {"vocab_file": "vocab.tiktoken"}`.
std::vector<std::string> vocabulary_files(std::string_view code) {
  constexpr std::string_view kAttribute = "vocab_files_names";
  const std::string lower = boost::to_lower_copy(std::string(code), std::locale::classic());
  std::vector<std::string> files;
  for (std::size_t at = lower.find(kAttribute); at != std::string::npos; at = lower.find(kAttribute, at)) {
    at = code.find_first_not_of(" =", at + kAttribute.size());
    if (at == std::string::npos || code[at] != '{') continue;
    const std::size_t end = code.find('}', at);
    std::string items(code.substr(at, end - at));
    std::ranges::replace(items, '\'', '"');
    const std::vector<std::string> parts = split(items, '"');
    for (std::size_t i = 1; i < parts.size(); i += 2) {
      if (parts[i - 1].find(':') != std::string::npos) files.push_back(parts[i]);
    }
    at = end;
  }
  return files;
}

}  // namespace

bool may_name_files(std::string_view name) {
  return name.ends_with(".py") || name.ends_with("config.json") || name.starts_with("config.");
}

bool may_be_named_by_config(std::string_view name) {
  return name.ends_with(".py") || is_versioned_file(name);
}

std::vector<std::string> files_named_by(std::string_view name, std::string_view text) {
  std::vector<std::string> files;
  if (name.ends_with(".py")) {
    files = relative_imports(text);
    append(files, vocabulary_files(text));
    return files;
  }
  // A broken config is reported by the job that needs it.
  refusal_of([&] { add_config_references(parse_json(text, name), files); });
  return files;
}

}  // namespace tensorferry
