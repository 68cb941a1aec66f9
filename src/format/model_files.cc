#include "format/model_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

namespace tensorferry {
namespace {

// Python files are the model's own code, which config.json may point to.
constexpr std::array kPatterns{
    "config.json", "*_config.json", "tokenizer*",  "*tokens*.json", "vocab*",         "merges.txt",
    "*.model",     "*.tiktoken",    "tekken.json", "*.jinja",       "chat_template*", "*.py",
    "LICEN[CS]E*", "licen[cs]e*",   "USE_POLICY*", "NOTICE*",
};

}  // namespace

bool is_model_file(std::string_view name) {
  const std::string text(name);
  return std::ranges::any_of(
      kPatterns, [&](const char* pattern) { return ::fnmatch(pattern, text.c_str(), FNM_PERIOD) == 0; });
}

ModelFiles find_model_files(const Location& folder) {
  ModelFiles files;
  if (!folder.is_folder()) return files;
  for (const Entry& entry : folder.list()) {
    if (!entry.is_folder && is_model_file(entry.name)) files.emplace(entry.name, folder / entry.name);
    if (!entry.is_folder || entry.name != kTemplateFolder) continue;
    for (const Entry& inner : (folder / entry.name).list()) {
      const std::string name = entry.name + "/" + inner.name;
      if (!inner.is_folder) files.emplace(name, folder / name);
    }
  }
  // An adapter beside a model is not carried, and transformers would look for its weights.
  if (files.contains(kConfigFile)) files.erase(kAdapterConfigFile);
  return files;
}

}  // namespace tensorferry
