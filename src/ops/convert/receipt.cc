#include "ops/convert/receipt.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"

namespace tensorferry {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Loss, values, overflowed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(UnitRecord, number, has_own_file, offset, length, words)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Receipt, record, losses)

std::string encode_receipts(const std::vector<Receipt>& receipts) { return dump_json(receipts); }

std::vector<Receipt> decode_receipts(std::string_view text) try {
  return parse_json(text, "a list of units");
} catch (const nlohmann::json::exception&) {
  throw damaged("a list of units is malformed");
}

}  // namespace tensorferry
