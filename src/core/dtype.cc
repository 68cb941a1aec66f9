#include "core/dtype.h"

#include <array>

namespace tensorferry {
namespace {

// The entries are in the order of DType.
constexpr auto kTypes = std::to_array<DTypeInfo>({
    {"bool", "|b1", "BOOL", 1, 8},
    {"int2", "", "", 1, 2},
    {"int4", "", "", 1, 4},
    {"int8", "|i1", "I8", 1, 8},
    {"int16", "<i2", "I16", 2, 16},
    {"int32", "<i4", "I32", 4, 32},
    {"int64", "<i8", "I64", 8, 64},
    {"uint2", "", "", 1, 2},
    {"uint4", "", "", 1, 4},
    {"uint8", "|u1", "U8", 1, 8},
    {"uint16", "<u2", "U16", 2, 16},
    {"uint32", "<u4", "U32", 4, 32},
    {"uint64", "<u8", "U64", 8, 64},
    {"float4_e2m1fn", "", "", 1, 4},
    {"float8_e3m4", "", "", 1, 8},
    {"float8_e4m3fn", "", "F8_E4M3", 1, 8},
    {"float8_e4m3fnuz", "", "F8_E4M3FNUZ", 1, 8},
    {"float8_e4m3b11fnuz", "", "", 1, 8},
    {"float8_e5m2", "", "F8_E5M2", 1, 8},
    {"float8_e5m2fnuz", "", "F8_E5M2FNUZ", 1, 8},
    {"float8_e8m0fnu", "", "F8_E8M0", 1, 8},
    {"bfloat16", "", "BF16", 2, 16},
    {"float16", "<f2", "F16", 2, 16},
    {"float32", "<f4", "F32", 4, 32},
    {"float64", "<f8", "F64", 8, 64},
    {"complex64", "<c8", "C64", 8, 64},
    {"complex128", "<c16", "", 16, 128},
});
static_assert(kTypes.size() == static_cast<std::size_t>(DType::kComplex128) + 1);

}  // namespace

const DTypeInfo& info(DType dtype) { return kTypes[static_cast<std::size_t>(dtype)]; }

std::optional<DType> find_dtype(std::string_view text, std::string_view DTypeInfo::*spelling) {
  if (text.empty()) return std::nullopt;
  for (std::size_t i = 0; i < kTypes.size(); ++i) {
    if (kTypes[i].*spelling == text) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace tensorferry
