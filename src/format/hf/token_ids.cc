#include "format/hf/token_ids.h"

#include <simdjson.h>

#include "core/error.h"
#include "core/model_limits.h"
#include "core/text.h"

namespace tensorferry {
namespace {

namespace ondemand = simdjson::ondemand;

std::int64_t checked_id(std::int64_t id) {
  if (id < 0 || id >= kMaxAxisSize) throw invalid("a token has the id {}", id);
  return id;
}

// A vocabulary maps each token to its id, or lists the tokens in the order of their ids.
std::int64_t id_count(ondemand::value vocabulary) {
  if (vocabulary.type() == ondemand::json_type::array)
    return static_cast<std::int64_t>(vocabulary.count_elements().value());
  std::int64_t count = 0;
  for (ondemand::field token : vocabulary.get_object())
    count = std::max(count, checked_id(token.value().get_int64()) + 1);
  return count;
}

void add_listed_tokens(ondemand::value tokens, TokenIds& ids) {
  for (ondemand::object token : tokens.get_array()) {
    const std::int64_t id = checked_id(token["id"].get_int64());
    ids.added[id] = token["content"].get_string().value();
  }
}

void add_decoded_tokens(ondemand::value tokens, TokenIds& ids) {
  for (ondemand::field token : tokens.get_object()) {
    const std::int64_t id = checked_id(parse_index(token.unescaped_key().value()).value_or(-1));
    ids.added[id] = token.value()["content"].get_string().value();
  }
}

}  // namespace

void add_token_ids(std::string_view name, std::string text, TokenIds& ids) try {
  text.reserve(text.size() + simdjson::SIMDJSON_PADDING);
  ondemand::parser parser;
  ondemand::document document = parser.iterate(text, text.capacity());
  for (ondemand::field field : document.get_object()) {
    const std::string key(field.unescaped_key().value());
    if (name == "vocab.json") {
      ids.ordinary = std::max(ids.ordinary, checked_id(field.value().get_int64()) + 1);
    } else if (name == "added_tokens.json") {
      ids.added[checked_id(field.value().get_int64())] = key;
    } else if (key == "added_tokens_decoder") {
      add_decoded_tokens(field.value(), ids);
    } else if (name == kTokenizerFile && key == "added_tokens") {
      add_listed_tokens(field.value(), ids);
    } else if (name == kTokenizerFile && key == "model") {
      ids.ordinary = std::max(ids.ordinary, id_count(field.value()["vocab"]));
    }
  }
} catch (const simdjson::simdjson_error& error) {
  throw invalid("cannot read {}: {}", name, error.what());
}

TokenIds token_ids_of(const ModelFiles& files) {
  TokenIds ids;
  const auto add = [&](const char* name) {
    return files.contains(name) &&
           !refusal_of([&] { add_token_ids(name, files.at(name).read(kMaxTokenizerBytes), ids); });
  };
  if (!add(kTokenizerFile)) {
    add("vocab.json");
    add("added_tokens.json");
  }
  add("tokenizer_config.json");
  return ids;
}

}  // namespace tensorferry
