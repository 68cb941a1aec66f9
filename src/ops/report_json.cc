// Formats the reports as JSON. Their field names are a contract with scripts.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "core/json.h"
#include "core/names.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry {
namespace {

using nlohmann::json;

template <class T>
json json_of(const T& value) {
  return value;
}

template <class T>
json json_of(const std::optional<T>& value) {
  return value ? json(*value) : json();
}

// Replaces an empty string with null in the fields `keys` of `object`.
json with_nulls(json object, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (object.at(key).get_ref<const std::string&>().empty()) object[key] = nullptr;
  }
  return object;
}

json fields_of(const Statistics& stats) {
  return {{"rms", stats.rms}, {"max_abs", stats.max_abs}, {"zeros", stats.zeros},
          {"nan", stats.nan}, {"inf", stats.inf},         {"values", stats.values}};
}

json fields_of(const std::vector<LayerStatistics>& layers) {
  json list = json::array();
  for (const LayerStatistics& layer : layers) list.emplace_back(fields_of(layer))["layer"] = layer.layer;
  return list;
}

void append_tensor(const TensorInfo& tensor, std::string& out) {
  out += R"({"name":)" + json_string(tensor.name) + R"(,"path":[)";
  for (const std::string& key : tensor.path)
    out += (&key == tensor.path.data() ? "" : ",") + json_string(key);
  fmt::format_to(std::back_inserter(out), R"(],"dtype":"{}","shape":[{}])", tensor.dtype,
                 fmt::join(tensor.shape, ","));
  if (!tensor.sha256.empty()) out += R"(,"sha256":)" + json_string(tensor.sha256);
  if (!tensor.random_key.empty()) out += R"(,"random_key":)" + json_string(tensor.random_key);
  if (tensor.stats) {
    json fields = fields_of(*tensor.stats);
    if (!tensor.layers.empty()) fields["layers"] = fields_of(tensor.layers);
    const std::string text = dump_json(fields);
    out += "," + text.substr(1, text.size() - 2);
  }
  out += '}';
}

}  // namespace

// Defines the JSON of a struct: an object with the members that are listed, under their own names.
#define TENSORFERRY_FIELD(name) out[#name] = json_of(value.name);
#define TENSORFERRY_JSON(Type, ...)                                           \
  void to_json(json& out, const Type& value) {                                \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(TENSORFERRY_FIELD, __VA_ARGS__)) \
  }

void to_json(json& out, Layout layout) { out = name_of(layout); }
void to_json(json& out, const Damage& damage) {
  out = with_nulls({{"name", damage.name}, {"problem", damage.problem}}, {"name"});
}

TENSORFERRY_JSON(LeftOut, name, reason)
TENSORFERRY_JSON(Rounded, name, values, overflowed, total)
TENSORFERRY_JSON(Detour, name, passes, via_scratch)
TENSORFERRY_JSON(QuantizedWeight, name, relative_error)
TENSORFERRY_JSON(Difference, name, reason, values, total, max_abs, max_rel, rel_l2, cosine)
TENSORFERRY_JSON(LayerDifference, layer, rel_l2, cosine)
TENSORFERRY_JSON(NonFinite, name, nan, inf)
TENSORFERRY_JSON(Misfit, name, shape, expected)
TENSORFERRY_JSON(OtherLeaf, name, path, kind, value)
TENSORFERRY_JSON(BlockError, layer, block, error, limit)
TENSORFERRY_JSON(RecipeInfo, name, summary, model_types, models)
TENSORFERRY_JSON(AdapterInfo, form, rank, alpha, targets, quantize, base, with_base)
TENSORFERRY_JSON(InspectReport, path, format, step, item, family, layout, parameters, bytes, other, notes)
TENSORFERRY_JSON(ConvertReport, source, destination, layout, family, dry_run, tensors, bytes, memory_bytes,
                 scratch_bytes, seconds, detours, rounded, left_out, notes, warnings, maxtext_args, files,
                 averaged, dtype, scheme, largest_errors, original)
TENSORFERRY_JSON(DiffReport, equal, a, b, compared, max_abs, only_in_a, only_in_b, differing, notes, layers)
TENSORFERRY_JSON(CheckReport, ok, path, tensors, bytes, damaged, non_finite, diagnosis, fix, missing, surplus,
                 misshapen, notes)
TENSORFERRY_JSON(VerifyReport, ok, path, reference, family, tokens, precision, rounding, max_abs, max_kl,
                 top1, top5, abs_limit, kl_limit, max_abs_by_token, blocks, first_bad_layer, first_bad_block,
                 differing, seconds, notes)
TENSORFERRY_JSON(GenerateReport, path, family, ids, stopped, tokens_per_second, seconds, notes)

std::string to_json(const InspectReport& report) {
  json fields = with_nulls(report, {"item", "family"});
  fields["adapter"] = report.adapter ? with_nulls(*report.adapter, {"quantize", "base"}) : json();
  fields["layers"] = fields_of(report.layers);
  std::string text = dump_json(fields);
  // The tensors go straight into the text: a JSON document of 100,000 would take more memory than all the
  // rest.
  text.back() = ',';
  text += R"("tensors":[)";
  for (const TensorInfo& tensor : report.tensors) {
    if (&tensor != report.tensors.data()) text += ',';
    append_tensor(tensor, text);
  }
  text += "]}";
  return text;
}

std::string to_json(const ConvertReport& report) {
  json fields = with_nulls(report, {"family", "dtype", "scheme", "original"});
  fields["to"] = name_of(report.to, report.library);
  return dump_json(fields);
}

std::string to_json(const DiffReport& report) { return dump_json(report); }

std::string to_json(const CheckReport& report) { return dump_json(with_nulls(report, {"diagnosis", "fix"})); }

std::string to_json(const VerifyReport& report) {
  return dump_json(with_nulls(report, {"rounding", "first_bad_block"}));
}

std::string to_json(const GenerateReport& report) {
  json fields = report;
  if (report.tokens_per_second <= 0) fields["tokens_per_second"] = nullptr;
  return dump_json(fields);
}

std::string to_json(const std::vector<RecipeInfo>& recipes) { return dump_json({{"recipes", recipes}}); }

}  // namespace tensorferry
