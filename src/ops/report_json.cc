// The reports as JSON. These field names are a contract with scripts.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/json.h"
#include "core/names.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LeftOut, name, reason)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Rounded, name, values, overflowed, total)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Detour, name, passes, via_scratch)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Difference, name, reason, values, total, max_abs, max_rel)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(NonFinite, name, nan, inf)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OtherLeaf, name, path, kind, value)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RecipeInfo, name, summary, model_types, models)

namespace {

using nlohmann::json;

json or_null(const std::string& text) { return text.empty() ? json() : json(text); }
json or_null(const std::optional<Layout>& layout) { return layout ? json(name_of(*layout)) : json(); }

template <class T>
json or_null(const std::optional<T>& value) {
  return value ? json(*value) : json();
}

json or_null(const std::optional<AdapterInfo>& adapter) {
  if (!adapter) return {};
  return {{"form", adapter->form},
          {"rank", adapter->rank},
          {"alpha", or_null(adapter->alpha)},
          {"targets", adapter->targets},
          {"quantize", or_null(adapter->quantize)},
          {"base", or_null(adapter->base)},
          {"with_base", adapter->with_base}};
}

json list_json(const std::vector<Damage>& damages) {
  json list = json::array();
  for (const auto& [name, problem] : damages) list.push_back({{"name", or_null(name)}, {"problem", problem}});
  return list;
}

json list_json(const std::vector<Misfit>& misfits) {
  json list = json::array();
  for (const auto& [name, shape, expected] : misfits)
    list.push_back({{"name", name}, {"shape", or_null(shape)}, {"expected", or_null(expected)}});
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
  out += '}';
}

}  // namespace

std::string to_json(const InspectReport& report) {
  std::string text = dump_json({{"path", report.path},
                                {"format", report.format},
                                {"step", or_null(report.step)},
                                {"item", or_null(report.item)},
                                {"family", or_null(report.family)},
                                {"layout", or_null(report.layout)},
                                {"adapter", or_null(report.adapter)},
                                {"parameters", report.parameters},
                                {"bytes", report.bytes},
                                {"other", report.other},
                                {"notes", report.notes}});
  // The tensors go straight into the text: a document of 100,000 would take more than all the rest.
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
  return dump_json({{"source", report.source},
                    {"destination", report.destination},
                    {"to", name_of(report.to)},
                    {"layout", or_null(report.layout)},
                    {"family", or_null(report.family)},
                    {"dry_run", report.dry_run},
                    {"tensors", report.tensors},
                    {"bytes", report.bytes},
                    {"memory_bytes", report.memory_bytes},
                    {"scratch_bytes", report.scratch_bytes},
                    {"seconds", report.seconds},
                    {"detours", report.detours},
                    {"rounded", report.rounded},
                    {"left_out", report.left_out},
                    {"notes", report.notes},
                    {"warnings", report.warnings},
                    {"maxtext_args", report.maxtext_args},
                    {"files", report.files}});
}

std::string to_json(const DiffReport& report) {
  return dump_json({{"equal", report.equal},
                    {"a", report.a},
                    {"b", report.b},
                    {"compared", report.compared},
                    {"max_abs", report.max_abs},
                    {"only_in_a", report.only_in_a},
                    {"only_in_b", report.only_in_b},
                    {"differing", report.differing},
                    {"notes", report.notes}});
}

std::string to_json(const CheckReport& report) {
  return dump_json({{"ok", report.ok},
                    {"path", report.path},
                    {"tensors", report.tensors},
                    {"bytes", report.bytes},
                    {"damaged", list_json(report.damaged)},
                    {"non_finite", report.non_finite},
                    {"diagnosis", or_null(report.diagnosis)},
                    {"fix", or_null(report.fix)},
                    {"missing", list_json(report.missing)},
                    {"surplus", list_json(report.surplus)},
                    {"misshapen", list_json(report.misshapen)},
                    {"notes", report.notes}});
}

std::string to_json(const VerifyReport& report) {
  json blocks = json::array();
  for (const BlockError& block : report.blocks)
    blocks.push_back({{"layer", or_null(block.layer)},
                      {"block", block.block},
                      {"error", block.error},
                      {"limit", block.limit}});
  return dump_json({{"ok", report.ok},
                    {"path", report.path},
                    {"reference", report.reference},
                    {"family", report.family},
                    {"tokens", report.tokens},
                    {"precision", report.precision},
                    {"rounding", or_null(report.rounding)},
                    {"max_abs", report.max_abs},
                    {"max_kl", report.max_kl},
                    {"top1", report.top1},
                    {"top5", report.top5},
                    {"abs_limit", or_null(report.abs_limit)},
                    {"kl_limit", or_null(report.kl_limit)},
                    {"max_abs_by_token", report.max_abs_by_token},
                    {"blocks", blocks},
                    {"first_bad_layer", or_null(report.first_bad_layer)},
                    {"first_bad_block", or_null(report.first_bad_block)},
                    {"differing", report.differing},
                    {"seconds", report.seconds},
                    {"notes", report.notes}});
}

std::string to_json(const GenerateReport& report) {
  return dump_json(
      {{"path", report.path},
       {"family", report.family},
       {"ids", report.ids},
       {"stopped", report.stopped},
       {"tokens_per_second", report.tokens_per_second > 0 ? json(report.tokens_per_second) : json()},
       {"seconds", report.seconds},
       {"notes", report.notes}});
}

std::string to_json(const std::vector<RecipeInfo>& recipes) { return dump_json({{"recipes", recipes}}); }

}  // namespace tensorferry
