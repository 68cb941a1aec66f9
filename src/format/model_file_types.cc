#include "format/model_file_types.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <nlohmann/json.hpp>
#include <set>

#include "core/text.h"

namespace tensorferry {
namespace {

// Outlines the top level of a JSON object, up to the end of the sample or the first syntax error.
struct JsonOutline {
  std::set<std::string, std::less<>> keys;
  std::size_t integers = 0;  // how many of the values are integers

  explicit JsonOutline(std::string_view sample) {
    using Event = nlohmann::json::parse_event_t;
    const auto visit = [&](int depth, Event event, const nlohmann::json& value) {
      if (depth == 1 && event == Event::key) keys.insert(value.get<std::string>());
      if (depth == 1 && event == Event::value && value.is_number_unsigned()) ++integers;
      return depth == 0;
    };
    std::ignore = nlohmann::json::parse(sample, visit, false);
  }
};

// The last line is left out, since the sample may end inside it.
std::vector<std::string> first_lines(std::string_view sample) {
  std::vector<std::string> lines = split(sample.substr(0, std::size_t{64} << 10), '\n');
  lines.pop_back();
  for (std::string& line : lines) {
    if (line.ends_with('\r')) line.pop_back();
  }
  return lines;
}

bool is_token_map(std::string_view sample) {
  const JsonOutline outline(sample);
  // The sample may end between a key and its value.
  const std::size_t cut = sample.find('}', sample.find_last_of('"')) == std::string_view::npos ? 1 : 0;
  return outline.integers > 0 && outline.integers + cut >= outline.keys.size();
}

bool is_merge_list(std::string_view sample) {
  const std::vector<std::string> lines = first_lines(sample);
  const auto is_pair = [](const std::string& line) { return std::ranges::count(line, ' ') == 1; };
  // Some lists have no first line that says what they are.
  return !lines.empty() && (lines.front().starts_with("#version:") || lines.size() > 1000) &&
         std::all_of(lines.begin() + 1, lines.end(), is_pair);
}

bool is_token_list(std::string_view sample) {
  return std::ranges::any_of(first_lines(sample),
                             [](const std::string& line) { return line == "[UNK]" || line == "<unk>"; });
}

// Each line has a token in Base64 and its rank.
bool is_tiktoken(std::string_view sample) {
  std::int64_t rank = 0;
  for (const std::string& line : first_lines(sample)) {
    const std::vector<std::string> words = split(line, ' ');
    if (words.size() != 2 || words[0].size() % 4 != 0 || parse_index(words[1]) != rank++) return false;
  }
  return rank > 1;
}

// A SentencePiece model is a protobuf that starts with its pieces: field 1, whose own field 1 is the text.
bool is_sentencepiece(std::string_view sample) {
  constexpr char kFirstField = '\x0a';
  constexpr char kScoreField = '\x15';
  for (int piece = 0; piece < 3; ++piece) {
    if (sample.size() < 4 || sample[0] != kFirstField || sample[2] != kFirstField) return false;
    const std::size_t end = 2 + static_cast<unsigned char>(sample[1]);
    const std::size_t text_end = 4 + static_cast<unsigned char>(sample[3]);
    if (text_end >= end || end > sample.size() || sample[text_end] != kScoreField) return false;
    sample.remove_prefix(end);
  }
  return true;
}

bool is_tokenizer_model(std::string_view sample) { return is_sentencepiece(sample) || is_tiktoken(sample); }

bool is_chat_template(std::string_view sample) {
  const auto has = [&](std::string_view part) { return sample.find(part) != std::string_view::npos; };
  return has("messages") && has("{%") && has("%}") && (has("endfor") || has("endif"));
}

// A type is recognized by `keys`, of which a JSON object must have one, or by `matches`, or not at all.
struct ModelFileType {
  std::string_view names;  // patterns, separated by spaces like `keys`
  std::string_view keys;
  bool (*matches)(std::string_view sample) = nullptr;
  bool needs_reference = false;  // the patterns are too broad, so another file has to name it
};

constexpr std::string_view kModelConfigKeys = "model_type architectures num_hidden_layers text_config";
constexpr std::string_view kTokenizerKeys = "added_tokens pre_tokenizer post_processor";

constexpr auto kModelFileTypes = std::to_array<ModelFileType>({
    {"config.json", kModelConfigKeys},
    {"generation_config.json",
     "transformers_version _from_model_config bos_token_id eos_token_id pad_token_id do_sample"},
    {"adapter_config.json", "peft_type lora_alpha target_modules"},
    // vLLM reads how the weights are quantized from these.
    {"hf_quant_config.json quantize_config.json", "quantization quant_method group_size"},
    {"preprocessor_config.json video_preprocessor_config.json processor_config.json",
     "processor_class image_processor_type video_processor_type feature_extractor_type image_processor"},
    // sentence-transformers keeps each module after the first in a numbered folder.
    {"modules.json [0-9]_*/config.json [0-9]_*/model.safetensors [0-9]_*/pytorch_model.bin", ""},
    {"config_sentence_transformers.json sentence_bert_config.json", "__version__ prompts max_seq_length"},
    {"audio_tokenizer_config.json", "audio_tokenizer_class"},
    {"tokenizer.json", kTokenizerKeys},
    {"tokenizer_config.json special_tokens_map.json",
     "tokenizer_class added_tokens_decoder additional_special_tokens model_max_length chat_template "
     "bos_token eos_token pad_token unk_token"},
    {"tekken.json", "vocab"},
    {"chat_template.json", "chat_template"},
    {"chat_template.jinja additional_chat_templates/*.jinja", "", is_chat_template},
    {"vocab.json added_tokens.json vocab-src.json vocab-tgt.json target_vocab.json entity_vocab.json", "",
     is_token_map},
    {"merges.txt", "", is_merge_list},
    {"vocab.txt", "", is_token_list},
    {"tokenizer.model tiktoken.model tokenizer.model.v[0-9] tokenizer.model.v[0-9][0-9] "
     "tokenizer.model.v[0-9]m[0-9] tokenizer.model.v[0-9][0-9]m[0-9] sentencepiece.model "
     "sentencepiece.bpe.model spiece.model spm.model spm_char.model source.spm target.spm",
     "", is_tokenizer_model},
    {"bpe.codes byte_maps.json dict.txt emoji.json normalizer.json prophetnet.tokenizer "
     "word_pronunciation.json word_shape.json",
     ""},
    {"config.*.json", kModelConfigKeys, nullptr, true},
    {"tokenizer.*.json", kTokenizerKeys, nullptr, true},
    {"*.model *.tiktoken", "", is_tokenizer_model, true},
});

const ModelFileType* model_file_type(std::string_view name) {
  const std::string text(name);
  for (const ModelFileType& type : kModelFileTypes) {
    for (const std::string& pattern : split(type.names, ' ')) {
      if (::fnmatch(pattern.c_str(), text.c_str(), FNM_PERIOD | FNM_PATHNAME) == 0) return &type;
    }
  }
  return nullptr;
}

}  // namespace

bool is_loaded_by_name(std::string_view name) {
  const ModelFileType* type = model_file_type(name);
  return type != nullptr && !type->needs_reference;
}

bool is_licence(std::string_view name) {
  constexpr auto kTitles = std::to_array<std::string_view>(
      {"license", "licenses", "copying", "notice", "notices", "third_party_notices", "third_party_licenses",
       "use_policy", "usage_policy", "model_license", "license_model", "license_code", "license_weights",
       "license_data", "license_apache", "license_mit"});
  std::string title = boost::to_lower_copy(std::string(name), std::locale::classic());
  if (title.ends_with(".txt") || title.ends_with(".md") || title.ends_with(".rst"))
    title.resize(title.rfind('.'));
  std::ranges::replace_if(
      title, [](char c) { return c == '-' || c == '.'; }, '_');
  if (const std::size_t at = title.find("licence"); at != std::string::npos) title.replace(at, 7, "license");
  return std::ranges::count(kTitles, title) > 0;
}

bool parses_as(std::string_view name, std::string_view sample) {
  const ModelFileType* type = model_file_type(name);
  if (type == nullptr) return false;
  if (type->keys.empty()) return type->matches != nullptr && type->matches(sample);
  const JsonOutline outline(sample);
  return std::ranges::any_of(split(type->keys, ' '),
                             [&](const std::string& key) { return outline.keys.contains(key); });
}

}  // namespace tensorferry
