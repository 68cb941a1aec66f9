#include "weights/tokenizer_files.h"

#include <algorithm>

#include "core/error.h"
#include "core/knowledge.h"
#include "format/any/open.h"
#include "format/hf/config.h"
#include "store/any/locate.h"

namespace tensorferry {
namespace {

constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";

bool has_known(const ModelFiles& files, std::string_view key) {
  return std::ranges::any_of(files, [&](const auto& file) { return is_known(key, file.first); });
}

// Older releases of transformers keep the template in the tokenizer's config.
bool has_template(const ModelFiles& files) {
  return has_known(files, "chat_templates") ||
         (files.contains(kTokenizerConfigFile) &&
          probe([&] { return load_config(files.at(kTokenizerConfigFile)); })["chat_template"].is_true());
}

template <class Test>
void erase_files(ModelFiles& files, const Test& test) {
  std::erase_if(files, [&](const auto& file) { return test(file.first); });
  std::erase_if(files.rejected, [&](const RejectedFile& file) { return test(file.name); });
}

}  // namespace

bool is_of_tokenizer(const std::string& name) {
  return is_known("vocabularies", name) || is_known("tokenizer_settings", name) ||
         is_known("chat_templates", name);
}

bool has_tokenizer(const ModelFiles& files) { return has_known(files, "vocabularies"); }

ModelFiles tokenizer_files(ModelFiles files) {
  erase_files(files, [](const std::string& name) { return !is_of_tokenizer(name); });
  files.unrelated.clear();
  return files;
}

ModelFiles overlaid(ModelFiles base, ModelFiles own) {
  if (has_tokenizer(own)) {
    erase_files(base, is_of_tokenizer);
  } else if (has_known(base, "chat_templates") && has_template(own)) {
    erase_files(base, [](const std::string& name) { return is_known("chat_templates", name); });
  }
  own.merge(base);
  return own;
}

ModelFiles with_named_tokenizer(ModelFiles files, const std::string& path) {
  if (path.empty()) return files;
  const Location folder = locate(path);
  if (!folder.is_folder())
    throw invalid("--tokenizer names a folder, and {} {}", folder.shown(),
                  folder.stat() ? "is a file" : "does not exist");
  ModelFiles named = tokenizer_files(find_model_files(folder));
  if (!named.rejected.empty()) throw invalid("{}", named.rejected.front().message);
  if (named.empty()) named = tokenizer_files(probe([&] { return open_checkpoint(folder).files; }));
  if (!has_tokenizer(named) && !(has_tokenizer(files) && !named.empty()))
    throw invalid("--tokenizer: {} has no tokenizer.json, tokenizer.model or other vocabulary",
                  folder.shown());
  return overlaid(std::move(files), std::move(named));
}

}  // namespace tensorferry
