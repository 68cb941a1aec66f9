#include "weights/tokenizer_files.h"

#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "core/knowledge.h"
#include "core/text.h"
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

// tokenizer.json may have 30 MB, and lists its added tokens first.
std::optional<std::int64_t> added_token_id(const Location& file, const std::string& token) {
  const std::unique_ptr<InputFile> input = file.open();
  std::string head(std::min(input->entry().size, 4 * kMiB), '\0');
  input->read(0, std::as_writable_bytes(std::span(head)));
  const std::size_t at = head.find(json_string(token), head.find("\"added_tokens\""));
  const std::size_t start = at == std::string::npos ? at : head.rfind('{', at);
  if (start == std::string::npos) return std::nullopt;
  return probe([&] {
           return parse_json(head.substr(start, head.find('}', at + token.size()) + 1 - start));
         })["id"]
      .integer();
}

std::optional<std::int64_t> end_token_id(const ModelFiles& files) {
  if (!files.contains(kTokenizerConfigFile)) return std::nullopt;
  const Value settings = probe([&] { return load_config(files.at(kTokenizerConfigFile)); });
  const Value token =
      settings["eos_token"].text() != nullptr ? settings["eos_token"] : settings["eos_token"]["content"];
  if (token.text() == nullptr) return std::nullopt;
  const Value added = settings["added_tokens_decoder"];
  for (const auto& [id, entry] : added.map()) {
    if (entry["content"] == token) return parse_index(id);
  }
  return files.contains("tokenizer.json") ? added_token_id(files.at("tokenizer.json"), *token.text())
                                          : std::nullopt;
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

std::optional<std::string> stopping_at_end_token(const ModelFiles& files, const Value& config) {
  const std::optional<std::int64_t> end = end_token_id(files);
  if (!end) return std::nullopt;
  const Value generation = files.contains(kGenerationConfigFile)
                               ? load_config(files.at(kGenerationConfigFile))
                               : Value(Value::Map());
  Value stated = generation["eos_token_id"];
  for (const Value& other : {config, config["text_config"]})
    stated = stated.is_null() ? other["eos_token_id"] : stated;
  Value::List stops = stated.integer() ? Value::List{stated} : stated.list();
  if (std::ranges::count(stops, Value(*end)) > 0) return std::nullopt;
  stops.insert(stops.begin(), *end);
  return config_text(generation.merged(Value::Map{{"eos_token_id", stops}}));
}

}  // namespace tensorferry
