#include "ops/convert/unit_result.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"

namespace tensorferry {
namespace {

constexpr int kResultDepth = 5;

// The JSON library would silently convert a fraction or a negative number to a count.
bool holds_only_counts(const nlohmann::json& value, int depth) {
  if (!value.is_structured())
    return value.is_boolean() ||
           (value.is_number_unsigned() && value.get<std::uint64_t>() <= kMaxTensorBytes);
  return depth > 0 && std::all_of(value.begin(), value.end(),
                                  [&](const auto& inner) { return holds_only_counts(inner, depth - 1); });
}

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Loss, values, overflowed)

static void to_json(nlohmann::json& fields, const UnitRecord& record) {
  fields = {{"number", record.number},
            {"has_own_file", record.has_own_file},
            {"offset", record.offset},
            {"length", record.length},
            {"words", record.words}};
  if (record.object != 0) fields["object"] = record.object;
}

static void from_json(const nlohmann::json& fields, UnitRecord& record) {
  record = {fields.at("number"), fields.at("has_own_file"), fields.at("offset"),
            fields.at("length"), fields.at("words"),        fields.value("object", std::uint64_t{0})};
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(UnitResult, record, losses)

std::string encode_results(const std::vector<UnitResult>& results) { return dump_json(results); }

std::vector<UnitResult> decode_results(std::string_view text) {
  const nlohmann::json list = parse_json(text, "a list of units");
  try {
    if (holds_only_counts(list, kResultDepth)) return list;
  } catch (const nlohmann::json::exception&) {
    // A field is absent, or of another type.
  }
  throw damaged("a list of units is malformed");
}

}  // namespace tensorferry
