#include "format/hf/config.h"

#include <array>

#include "core/error.h"
#include "core/knowledge.h"
#include "core/model_limits.h"
#include "core/text.h"

namespace tensorferry {
namespace {

constexpr const char* kText = "text_config";
// A model that speaks has its text model and its towers one level further down.
constexpr const char* kThinker = "thinker_config";
constexpr std::array kDTypeFields{"dtype", "torch_dtype"};

bool is_composite(const Value& config) { return config[kText].is_true() || config[kText] == Value::Map(); }

std::string_view kind_of(const Value& value) {
  if (value.number()) return "a number, or true or false";
  return value.text() != nullptr ? "a text" : "a list or an object";
}

}  // namespace

Value parse_config(const std::string& text, const std::string& name) try {
  Value config = parse_json(text);
  if (config.map().empty()) throw invalid("it is not a JSON object with fields");
  return config;
} catch (const Error& error) {
  throw about("cannot read " + name, error);
}

std::string read_config(const Location& file) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const std::string text = file.read(kMaxConfigBytes);
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

Value load_config(const Location& file) { return parse_config(read_config(file), file.shown()); }

std::string config_text(const Value& config) { return config.json(2) + "\n"; }

Value text_fields(const Value& config, const Value::Map& defaults) {
  if (config[kThinker].is_true()) return text_fields(config[kThinker], defaults);
  Value::Map fields = (is_composite(config) ? config[kText] : config).map();
  for (const auto& [key, fallback] : defaults) {
    const Value& value = fields.try_emplace(key, fallback).first->second;
    if (value.is_null() || fallback.is_null() || kind_of(value) == kind_of(fallback)) continue;
    throw invalid("the config's {} is {}, but it must be like {}", printable(key),
                  printable(value.json().substr(0, 100)), printable(fallback.json()));
  }
  return fields;
}

Value with_text_fields(const Value& config, const Value::Map& changes) {
  if (changes.empty()) return config;
  if (config[kThinker].is_true())
    return config.merged(Value::Map{{kThinker, with_text_fields(config[kThinker], changes)}});
  return config.merged(is_composite(config) ? Value::Map{{kText, changes}} : changes);
}

Value text_model_alone(const Value& config) {
  const bool has_thinker = config[kThinker].is_true();
  if (!is_composite(config) && !has_thinker) return config;
  Value::Map fields = (has_thinker ? text_model_alone(config[kThinker]) : config[kText]).map();
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "dtype",
                          "torch_dtype", "transformers_version"}) {
    if (!config[key].is_null()) fields[key] = config[key];
  }
  return fields;
}

Value quantization_of(const Value& config) {
  for (const Value& field : known("quantization_fields")) {
    for (const Value& part : {config, config[kText]}) {
      if (Value found = part[field.plain()]; !found.map().empty()) return found;
    }
  }
  return {};
}

Value without_quantization(const Value& config) {
  Value::Map fields = config.map();
  std::erase_if(fields, [](const auto& field) {
    return is_known("quantization_fields", field.first) && !field.second.is_null();
  });
  for (auto& [key, value] : fields) {
    if (key.ends_with("_config") && !value.map().empty()) value = without_quantization(value);
  }
  return fields;
}

std::optional<DType> stated_dtype(const Value& config) {
  for (const Value& part : {config, config[kText], config[kThinker]}) {
    for (const char* key : kDTypeFields) {
      if (const auto dtype = find_dtype(part[key].plain())) return dtype;
    }
  }
  return std::nullopt;
}

Value with_dtype(const Value& config, DType dtype) {
  Value::Map fields = config.map();
  for (auto& [key, value] : fields) {
    if ((key == kDTypeFields[0] || key == kDTypeFields[1]) && value.text() != nullptr) {
      value = std::string(name_of(dtype));
    } else if (key.ends_with("_config") && stated_dtype(value)) {
      value = with_dtype(value, dtype);
    }
  }
  return fields;
}

}  // namespace tensorferry
