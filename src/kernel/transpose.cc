#include <algorithm>
#include <cstring>

#include "kernel/copy.h"

// The transposition keeps arrays of vectors, which need a size that is known when compiling.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/transpose.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;
using Starts = std::span<const std::int64_t>;

template <class T>
void transpose_elements(const std::byte* from, Starts rows, std::byte* to, Starts columns) {
  for (std::size_t c = 0; c < columns.size(); ++c) {
    for (std::size_t r = 0; r < rows.size(); ++r)
      std::memcpy(to + columns[c] + r * sizeof(T), from + rows[r] + c * sizeof(T), sizeof(T));
  }
}

#if HWY_TARGET == HWY_SCALAR

template <class T>
void transpose_typed(const std::byte* from, Starts rows, std::byte* to, Starts columns) {
  transpose_elements<T>(from, rows, to, columns);
}

#else

constexpr std::size_t kVectorBytes = HWY_MIN(HWY_MAX_BYTES, 32);

// Shuffles work inside 16 bytes, so a wider vector holds two squares, one above the other.
template <class T>
HWY_INLINE void transpose_block(const std::byte* from, const std::int64_t* rows, std::byte* to,
                                const std::int64_t* columns) {
  constexpr std::size_t kSide = 16 / sizeof(T);
  const hn::FixedTag<T, kVectorBytes / sizeof(T)> wide;
  const hn::Full128<T> narrow;
  hn::Vec<decltype(wide)> lines[kSide];
  hn::Vec<decltype(wide)> mixed[kSide];
  HWY_UNROLL(16)
  for (std::size_t i = 0; i < kSide; ++i) {
    const auto upper = hn::LoadU(narrow, reinterpret_cast<const T*>(from + rows[i]));
    if constexpr (kVectorBytes == 16) {
      lines[i] = upper;
    } else {
      lines[i] =
          hn::Combine(wide, hn::LoadU(narrow, reinterpret_cast<const T*>(from + rows[i + kSide])), upper);
    }
  }
  HWY_UNROLL(4)
  for (std::size_t round = 1; round < kSide; round *= 2) {
    HWY_UNROLL(8)
    for (std::size_t i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(wide, lines[i], lines[i + kSide / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(wide, lines[i], lines[i + kSide / 2]);
    }
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < kSide; ++i) lines[i] = mixed[i];
  }
  HWY_UNROLL(16)
  for (std::size_t i = 0; i < kSide; ++i) hn::StoreU(lines[i], wide, reinterpret_cast<T*>(to + columns[i]));
}

template <class T>
void transpose_typed(const std::byte* from, Starts rows, std::byte* to, Starts columns) {
  constexpr std::size_t kWidth = 16 / sizeof(T);
  constexpr std::size_t kHeight = kVectorBytes / sizeof(T);
  // This many source lines stay in the cache while the columns go by.
  constexpr std::size_t kBand = 128;
  if (rows.size() < kHeight || columns.size() < kWidth) return transpose_elements<T>(from, rows, to, columns);
  for (std::size_t band = 0; band < rows.size(); band += kBand) {
    const std::size_t band_end = std::min(band + kBand, rows.size());
    for (std::size_t next_column = 0; next_column < columns.size(); next_column += kWidth) {
      // A block at the edge overlaps the one before it.
      const std::size_t c = std::min(next_column, columns.size() - kWidth);
      // The target's rows are short and far apart, which the processor's own prefetching does not follow.
      for (const std::int64_t ahead : columns.subspan(std::min(c + 16, columns.size() - kWidth), kWidth)) {
        for (std::size_t at = band * sizeof(T); at < band_end * sizeof(T); at += 64)
          __builtin_prefetch(to + ahead + at, 1);
      }
      for (std::size_t next_row = band; next_row < band_end; next_row += kHeight) {
        const std::size_t r = std::min(next_row, rows.size() - kHeight);
        transpose_block<T>(from + c * sizeof(T), &rows[r], to + r * sizeof(T), &columns[c]);
      }
    }
  }
}

#endif

void transpose_any(const std::byte* from, Starts rows, std::byte* to, Starts columns, std::int64_t size) {
  if (size == 1) return transpose_typed<std::uint8_t>(from, rows, to, columns);
  if (size == 2) return transpose_typed<std::uint16_t>(from, rows, to, columns);
  if (size == 4) return transpose_typed<std::uint32_t>(from, rows, to, columns);
  transpose_typed<std::uint64_t>(from, rows, to, columns);
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {

HWY_EXPORT(transpose_any);

void transpose_matrix(const std::byte* from, std::span<const std::int64_t> rows, std::byte* to,
                      std::span<const std::int64_t> columns, std::int64_t element_size) {
  HWY_DYNAMIC_DISPATCH(transpose_any)(from, rows, to, columns, element_size);
}

}  // namespace tensorferry
#endif
