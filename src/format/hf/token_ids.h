// Finds out which ids a tokenizer can give, without loading it.
#pragma once
#include <map>

#include "format/model_files.h"

namespace tensorferry {

inline constexpr const char* kTokenizerFile = "tokenizer.json";
inline constexpr std::int64_t kMaxTokenizerBytes = 256 * kMiB;

struct TokenIds {
  std::int64_t ordinary = 0;                  // the ids of the tokenizer's own model are below this
  std::map<std::int64_t, std::string> added;  // the added tokens, by their ids
};

// Adds what the text of the file `name` says, which is tokenizer.json, tokenizer_config.json, vocab.json or
// added_tokens.json. Throws Error if it is not such a file.
void add_token_ids(std::string_view name, std::string text, TokenIds& ids);

// Reads those four files. A tokenizer that has none of them has no ids.
[[nodiscard]] TokenIds token_ids_of(const ModelFiles& files);

}  // namespace tensorferry
