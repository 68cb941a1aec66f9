#include "lora/judge.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/lists.h"
#include "core/text.h"
#include "format/model_files.h"
#include "lora/maxtext_factors.h"
#include "lora/merge.h"
#include "ops/check/fix_command.h"

namespace tensorferry::lora {
namespace {

// For jobs that only the adapter's shapes matter to.
Adapter with_any_alpha(const Checkpoint& checkpoint) {
  Adapter adapter(checkpoint, {.quantize = "none"});
  if (!adapter.settings.alpha()) adapter.settings.set("lora_alpha", 1.0);
  return adapter;
}

// A model that has the config's shapes, and no data.
Checkpoint stand_in(const ModelOptions& options) {
  Checkpoint base{.location = {nullptr, "of the config"}};
  ResolvedModel resolved = require_model(base, options);
  resolved.model.include_tower();
  base.tree = expected_hf(resolved.model.mappings(), DType::kFloat32);
  return base;
}

// What sets the adapter's strength and its base, as text. Empty where it is not known.
std::map<std::string, std::string> strength_of(const Adapter& adapter) {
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

std::optional<AdapterInfo> info_of(const Checkpoint& checkpoint, std::vector<std::string>& notes) try {
  const Content content = content_of(checkpoint);
  if (content == Content::kNoAdapter) return std::nullopt;
  const Adapter adapter(checkpoint, {});
  std::set<std::string> targets = adapter.peft ? adapter.peft->targets() : std::set<std::string>();
  for (const Leaf& leaf : adapter.factors) targets.insert(leaf.path.end()[-2].text);
  const Value config = adapter.peft ? adapter.peft->config() : Value();
  if (config["use_rslora"].is_true()) notes.emplace_back("its scale is alpha / sqrt(rank) (use_rslora)");
  if (config["rank_pattern"].is_true() || config["alpha_pattern"].is_true())
    notes.emplace_back("some modules have a rank or an alpha of their own (rank_pattern, alpha_pattern)");
  return AdapterInfo{adapter.peft ? "peft" : "maxtext",  adapter.rank(),
                     adapter.settings.alpha(),           {targets.begin(), targets.end()},
                     adapter.settings.quantize(),        adapter.settings.base(),
                     content == Content::kFactorsAndBase};
} catch (const Error& error) {
  notes.push_back("as an adapter, it cannot be converted or merged: " + first_line(error));
  return std::nullopt;
}

std::string flaw_of(const Checkpoint& checkpoint) try {
  if (content_of(checkpoint) == Content::kNoAdapter) return "";
  const Adapter adapter(checkpoint, {});
  if (adapter.peft) {
    adapter.peft->require_pairs();
  } else {
    static_cast<void>(adapter.flat_factors(std::nullopt, 1));
  }
  return "";
} catch (const Error& error) {
  // A kind of adapter that is not known here is not broken for that.
  return error.kind() == Error::Kind::kMismatch ? error.what() : "";
}

Verdict check_fit(const Checkpoint& adapter, const std::string& url, std::optional<Checkpoint> base,
                  std::optional<Layout> layout, const ModelOptions& model) {
  const std::optional<Layout> stored = layout_of(adapter.tree);
  if (!base) {
    base = stand_in(model);
  } else if (!layout && stored) {
    layout = layout_of(base->tree);
  }
  Converted merged;
  try {
    merge_adapter(*base, with_any_alpha(adapter), {.dry_run = true, .model = model}, merged);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kMismatch) throw;
    return {.diagnosis = error.what()};
  }
  if (!merged.warnings.empty()) return {.diagnosis = merged.warnings.front()};
  Verdict verdict;
  const auto is_wrapped = [](const Leaf& leaf) {
    return is_factor(leaf) && leaf.path.front().text == "params";
  };
  if (is_peft(adapter)) {
    if (layout) verdict.diagnosis = "it fits the model, but it is in PEFT's form, and MaxText's is expected";
  } else if (stored && layout && stored != layout) {
    verdict.diagnosis = fmt::format("it fits the model, but its layers are {} and the model expects them {}",
                                    name_of(*stored), name_of(*layout));
  } else if (std::ranges::any_of(adapter.tree, is_wrapped)) {
    verdict.diagnosis =
        "it fits the model, but its factors are under params, where lora.lora_restore_path does not look";
  }
  if (verdict.diagnosis.empty()) return {.matches = true};
  ModelOptions named = model;
  if (named.config.empty() && named.model.empty() && base->files.contains(kConfigFile))
    named.config = base->location.path;
  verdict.fix = fix_command(adapter, url, layout.value_or(stored.value_or(Layout::kScanned)), false, named);
  return verdict;
}

Comparable align(Checkpoint& a, Checkpoint& b, const ModelOptions& model) {
  Comparable result;
  if (is_peft(a) != is_peft(b)) {
    Checkpoint& peft = is_peft(a) ? a : b;
    Checkpoint& maxtext = is_peft(a) ? b : a;
    // Going the way that the conversion went makes a lossless one equal bit for bit.
    const bool was_exported = !ConversionRecord::read(peft.provenance).family.empty();
    Checkpoint& moved = was_exported ? maxtext : peft;
    const Checkpoint& other = was_exported ? peft : maxtext;
    ConvertOptions options{.to = was_exported ? Target::kPeft : Target::kMaxText,
                           .layout = layout_of(other.tree),
                           .model = model};
    if (!Settings(maxtext).alpha()) {
      result.notes.push_back(
          fmt::format("{} records no alpha, so only the factors are compared", maxtext.location.shown()));
      options.adapter.alpha = Adapter(peft, {}).settings.alpha();
    }
    if (other.files.contains(kConfigFile)) moved.files.emplace(kConfigFile, other.files.at(kConfigFile));
    if (ConversionRecord::read(moved.provenance).family.empty() || was_exported) {
      for (const auto& [key, value] : other.provenance) {
        if (!key.starts_with(kRecord)) moved.provenance[key] = value;
      }
    }
    Converted translation = translate(moved, options, "compare");
    moved.tree = std::move(translation.tree);
    moved.files.erase(kAdapterConfigFile);
    result.notes.push_back(
        fmt::format("they are compared in {} form", was_exported ? "PEFT's" : "MaxText's"));
    // Both now have one scale, which is that of MaxText's record.
    const Value made = parse_json(translation.provenance.at(kRecord));
    const Adapter kept(other, {});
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
  try {
    first = strength_of(Adapter(a, {}));
    second = strength_of(Adapter(b, {}));
  } catch (const Error& error) {
    result.notes.push_back("only their tensors are compared: " + first_line(error));
  }
  for (const auto& [key, text] : first) {
    if (text.empty() || second[key].empty() || second[key] == text) continue;
    result.a.push_back({{{"lora"}, {key}}, {}, Leaf::Kind::kString, text});
    result.b.push_back({{{"lora"}, {key}}, {}, Leaf::Kind::kString, second[key]});
  }
  return result;
}

}  // namespace tensorferry::lora
