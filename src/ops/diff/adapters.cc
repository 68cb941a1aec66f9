#include <cmath>

#include "core/error.h"
#include "lora/convert.h"
#include "ops/diff/comparable.h"

namespace tensorferry {
namespace {

// Returns the settings that decide the adapter's strength and its base. An unknown one is an empty string.
std::map<std::string, std::string> strength_of(const lora::Adapter& adapter) {
  const Value config = adapter.peft ? adapter.peft->config() : Value();
  const auto rank = static_cast<double>(adapter.rank());
  std::map<std::string, std::string> texts{{"quantize", adapter.settings.quantize()}};
  if (const std::optional<double> alpha = adapter.settings.alpha())
    texts["scale"] =
        fmt::format("{:.9g}", *alpha / (config["use_rslora"].is_true() ? std::sqrt(rank) : rank));
  texts["alpha_pattern"] = config["alpha_pattern"].is_true() ? config["alpha_pattern"].json() : "{}";
  if (config["rank_pattern"].is_true())
    texts["use_rslora"] = config["use_rslora"].is_true() ? "true" : "false";
  return texts;
}

}  // namespace

Comparable align_adapters(Checkpoint& a, Checkpoint& b, const ModelOptions& model) {
  Comparable result;
  if (lora::is_peft(a) != lora::is_peft(b)) {
    Checkpoint& peft = lora::is_peft(a) ? a : b;
    Checkpoint& maxtext = lora::is_peft(a) ? b : a;
    // Converting in the original direction makes a lossless conversion compare equal bit for bit.
    const bool is_librarys = library_of(maxtext.tree) != nullptr;
    const bool was_exported = is_librarys || !ConversionRecord::read(peft.provenance).family.empty();
    Checkpoint& moved = was_exported ? maxtext : peft;
    const Checkpoint& other = was_exported ? peft : maxtext;
    ConvertOptions options{.layout = layout_of(other.tree), .model = model};
    // What a library computed otherwise than the config says is no difference between the factors.
    options.model.allow.inexact = options.model.allow.inexact || is_librarys;
    if (!lora::Adapter(maxtext, {}).settings.alpha()) {
      result.notes.push_back(
          fmt::format("{} records no alpha, so only the factors are compared", maxtext.location.shown()));
      options.adapter.alpha = lora::Adapter(peft, {}).settings.alpha();
    }
    if (other.files.contains(kConfigFile)) moved.files.emplace(kConfigFile, other.files.at(kConfigFile));
    if (ConversionRecord::read(moved.provenance).family.empty() || was_exported) {
      for (const auto& [key, value] : other.provenance) {
        if (!key.starts_with(lora::kRecord)) moved.provenance[key] = value;
      }
    }
    const auto convert = was_exported ? lora::export_adapter : lora::import_adapter;
    Converted converted = trying_to("compare", moved.location, [&] {
      return convert({moved, options.adapter}, options);
    });
    moved.tree = std::move(converted.tree);
    moved.files.erase(kAdapterConfigFile);
    result.notes.push_back(
        fmt::format("they are compared in {} form", was_exported ? "PEFT's" : "MaxText's"));
    // After the conversion both have one scale, which MaxText's record holds.
    const Value made = parse_json(converted.provenance.at(lora::kRecord));
    const lora::Adapter kept(other, {});
    const std::string scale = fmt::format(
        "{:.9g}", made["lora_alpha"].number().value_or(0) / made["lora_rank"].number().value_or(1));
    if (const std::string own = strength_of(kept)["scale"]; !own.empty() && own != scale) {
      (&moved == &a ? result.a : result.b).push_back({{{"lora"}, {"scale"}}, {}, Leaf::Kind::kString, scale});
      (&moved == &a ? result.b : result.a).push_back({{{"lora"}, {"scale"}}, {}, Leaf::Kind::kString, own});
    }
    return result;
  }
  std::map<std::string, std::string> second;
  std::map<std::string, std::string> first;
  const std::optional<Error> refusal = refusal_of([&] {
    first = strength_of(lora::Adapter(a, {}));
    second = strength_of(lora::Adapter(b, {}));
  });
  if (refusal) result.notes.push_back("only their tensors are compared: " + first_line(*refusal));
  for (const auto& [key, text] : first) {
    if (text.empty() || second[key].empty() || second[key] == text) continue;
    result.a.push_back({{{"lora"}, {key}}, {}, Leaf::Kind::kString, text});
    result.b.push_back({{{"lora"}, {key}}, {}, Leaf::Kind::kString, second[key]});
  }
  return result;
}

}  // namespace tensorferry
