#include "lora/settings.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"
#include "format/peft/config.h"

namespace tensorferry::lora {
namespace {

constexpr const char* kType = "lora_weight_qtype";
constexpr const char* kTile = "lora_tile_size";
constexpr const char* kNone = "none";
// These are in the order of QuantType.
constexpr std::array<std::string_view, 4> kTypeNames{"int8", "int4", "nf4", "float8_e4m3fn"};

std::optional<Quantization> parse_quantization(const std::string& text) {
  if (text.empty() || text == kNone) return std::nullopt;
  const std::vector<std::string> parts = split(text, ':');
  const auto* const name = std::ranges::find(kTypeNames, parts[0]);
  const std::int64_t tile = parts.size() == 2 ? parse_index(parts[1]).value_or(0) : 0;
  if (name == kTypeNames.end() || (parts.size() > 1 && tile < 1)) {
    throw invalid(
        "the quantization {} is not known: --quantize takes int8, int4, nf4 or float8_e4m3fn, with or "
        "without a tile size as in nf4:64, or none",
        printable(text));
  }
  return Quantization{static_cast<QuantType>(name - kTypeNames.begin()), tile};
}

Error contradiction(std::string_view flag, const std::string& given, const std::string& recorded) {
  return advise(
      invalid("{} is {}, but the LoRA adapter records {}", flag, printable(given), printable(recorded)), "",
      fmt::format("leave {} out: it is for adapters that record nothing", flag));
}

}  // namespace

Settings::Settings(const Checkpoint& checkpoint) {
  fields_ = parse_json(checkpoint.step_content.metadata)[kRecord].map();
  // A sidecar does not apply to files that another program has replaced.
  const auto own = checkpoint.provenance.find(kRecord);
  if (fields_.empty() && checkpoint.has_checksums && own != checkpoint.provenance.end())
    fields_ = parse_json(own->second).map();
  fields_.erase("lora_restore_path");
}

Value Settings::operator[](std::string_view key) const {
  const auto found = fields_.find(key);
  return found == fields_.end() ? Value() : found->second;
}

void Settings::complete(const AdapterOptions& options) {
  if (const Value recorded = (*this)["lora_alpha"]; !recorded.is_null() && !is_alpha(recorded)) {
    throw invalid("its lora_alpha is {}, and must be a number of at most {:g}",
                  printable(recorded.json().substr(0, 100)), kMaxAlpha);
  }
  if (options.alpha) {
    if (!(*options.alpha > 0) || *options.alpha > kMaxAlpha)
      throw invalid("--lora-alpha is a number above 0 and up to {:g}, not {}", kMaxAlpha, *options.alpha);
    if (const std::optional<double> recorded = alpha(); recorded && recorded != options.alpha)
      throw contradiction("--lora-alpha", Value(*options.alpha).plain(), Value(*recorded).plain());
    set("lora_alpha", *options.alpha);
  }
  if (options.quantize.empty()) return;
  const std::optional<Quantization> given = parse_quantization(options.quantize);
  const std::string recorded = quantize();
  set(kType, given ? Value(split(options.quantize, ':')[0]) : Value());
  set(kTile, given && given->tile > 0 ? Value(given->tile) : Value());
  // `none` is a choice, not a mistake: it asks for the base at full precision.
  if (given && !recorded.empty() && recorded != quantize())
    throw contradiction("--quantize", quantize(), recorded);
}

// MaxText writes 0 where its flag was not given.
std::optional<double> Settings::alpha() const {
  const std::optional<double> alpha = (*this)["lora_alpha"].number();
  return alpha == 0 ? std::nullopt : alpha;
}

double Settings::required_alpha() const {
  if (const std::optional<double> known = alpha()) return *known;
  throw advise(
      invalid("nothing records the LoRA adapter's alpha, which sets its strength"),
      "Tunix and MaxText's fine-tuning save no settings, and a PEFT adapter has them in adapter_config.json.",
      "pass --lora-alpha with the lora_alpha of the run");
}

std::string Settings::quantize() const {
  if (!fields_.contains(kType)) return "";
  if (!is_quantized()) return kNone;
  return (*this)[kType].plain() + ((*this)[kTile].is_true() ? ":" + (*this)[kTile].plain() : "");
}

std::optional<Quantization> Settings::quantization() const {
  if (!is_quantized()) return std::nullopt;
  const Value method = (*this)["weight_calibration_method"];
  if (method.is_null() && std::ranges::count(kTypeNames, (*this)[kType].plain()) > 0)
    return parse_quantization(quantize());
  throw advise(invalid("its base was quantized as {}{}, which cannot be repeated here", printable(quantize()),
                       method.is_null() ? "" : " by the calibration " + printable(method.plain())),
               "", "pass --quantize none to merge it onto the base at full precision");
}

bool Settings::is_quantized() const { return (*this)[kType].is_true(); }

std::string Settings::base() const {
  const Value path = (*this)["base"]["path"];
  return path.text() != nullptr ? *path.text() : "";
}

std::vector<std::string> Settings::arguments() const {
  std::vector<std::string> arguments{"lora.enable_lora=true"};
  for (const char* key : {"lora_rank", "lora_alpha", "lora_module_path", kType, kTile}) {
    if ((*this)[key].is_true())
      arguments.push_back(printable(fmt::format("lora.{}={}", key, (*this)[key].plain())));
  }
  return arguments;
}

}  // namespace tensorferry::lora
