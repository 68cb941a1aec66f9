// Element types. Types narrower than a byte take one byte an element, as they do in NumPy and zarr.
#pragma once
#include <cstdint>
#include <optional>
#include <string_view>

namespace tensorferry {

enum class DType : std::uint8_t {
  kBool,
  kInt2,
  kInt4,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint2,
  kUint4,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kFloat4E2m1fn,
  kFloat8E3m4,
  kFloat8E4m3fn,
  kFloat8E4m3fnuz,
  kFloat8E4m3b11fnuz,
  kFloat8E5m2,
  kFloat8E5m2fnuz,
  kFloat8E8m0fnu,
  kBfloat16,
  kFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

struct DTypeInfo {
  std::string_view name;         // NumPy's name, which zarr 3 uses too
  std::string_view zarr2;        // NumPy's type string; empty where zarr 2 uses the name
  std::string_view safetensors;  // empty where safetensors has no such type
  int size;                      // bytes per element
  int bits;                      // significant bits per element
};

[[nodiscard]] const DTypeInfo& info(DType dtype);
[[nodiscard]] inline std::string_view name_of(DType dtype) { return info(dtype).name; }
[[nodiscard]] inline std::int64_t size_of(DType dtype) { return info(dtype).size; }

// Returns the type that is spelled `text` in the given column of DTypeInfo.
[[nodiscard]] std::optional<DType> find_dtype(std::string_view text,
                                              std::string_view DTypeInfo::*spelling = &DTypeInfo::name);

// Returns true for bfloat16, float16, float32 and float64, the types that weights are cast between.
[[nodiscard]] constexpr bool is_wide_float(DType dtype) {
  return dtype >= DType::kBfloat16 && dtype <= DType::kFloat64;
}

// Returns true for the 4-bit and 8-bit floats, which mean little without their scales.
[[nodiscard]] constexpr bool is_narrow_float(DType dtype) {
  return dtype >= DType::kFloat4E2m1fn && dtype <= DType::kFloat8E8m0fnu;
}

}  // namespace tensorferry
