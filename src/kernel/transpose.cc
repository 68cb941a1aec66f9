#include <algorithm>
#include <cstring>

#include "kernel/copy.h"

// The transposition keeps arrays of vectors, which need a size that is known when compiling.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/transpose.cc"
#include <hwy/cache_control.h>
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

constexpr std::size_t kLineBytes = 64;
// This many source lines stay in the cache while their columns go by.
constexpr std::size_t kBand = 128;

// Loads 16 bytes from each of the rows `first`, `first + kSide` and so on, as many as the vector holds.
template <std::size_t kBytes, class T, class RowAt>
HWY_INLINE auto load_pieces(const RowAt& row_at, std::size_t first) {
  const hn::FixedTag<T, kBytes / sizeof(T)> tag;
  if constexpr (kBytes == 16) {
    return hn::LoadU(tag, reinterpret_cast<const T*>(row_at(first)));
  } else {
    return hn::Combine(tag, load_pieces<kBytes / 2, T>(row_at, first + kBytes / 2 / sizeof(T)),
                       load_pieces<kBytes / 2, T>(row_at, first));
  }
}

// Shuffles work inside 16 bytes, so a wider vector holds several squares, one above the other.
template <class T, std::size_t kBytes, class RowAt>
HWY_INLINE void transpose_block(const RowAt& row_at, std::byte* to, const std::int64_t* columns,
                                bool streams) {
  constexpr std::size_t kSide = 16 / sizeof(T);
  const hn::FixedTag<T, kBytes / sizeof(T)> wide;
  hn::Vec<decltype(wide)> lines[kSide];
  hn::Vec<decltype(wide)> mixed[kSide];
  HWY_UNROLL(16)
  for (std::size_t i = 0; i < kSide; ++i) lines[i] = load_pieces<kBytes, T>(row_at, i);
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
  if (streams) {
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < kSide; ++i) hn::Stream(lines[i], wide, reinterpret_cast<T*>(to + columns[i]));
  } else {
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < kSide; ++i) hn::StoreU(lines[i], wide, reinterpret_cast<T*>(to + columns[i]));
  }
}

// Transposes `height` rows, and the `width` columns from `first` on. row_at(r) is where those start in row r.
template <class T, std::size_t kBytes, class RowAt>
HWY_INLINE void transpose_band(const RowAt& row_at, std::size_t height, std::byte* to, Starts columns,
                               std::size_t first, std::size_t width, bool streams) {
  constexpr std::size_t kWidth = 16 / sizeof(T);
  constexpr std::size_t kHeight = kBytes / sizeof(T);
  for (std::size_t next_column = 0; next_column < width; next_column += kWidth) {
    // A block at the edge overlaps the one before it.
    const std::size_t c = std::min(next_column, width - kWidth);
    // The target's rows are short and far apart, which the processor's own prefetching does not follow.
    for (const std::int64_t ahead :
         columns.subspan(std::min(first + c + 16, columns.size() - kWidth), streams ? 0 : kWidth)) {
      for (std::size_t at = 0; at < height * sizeof(T); at += kLineBytes)
        __builtin_prefetch(to + ahead + at, 1);
    }
    for (std::size_t next_row = 0; next_row < height; next_row += kHeight) {
      const std::size_t r = std::min(next_row, height - kHeight);
      transpose_block<T, kBytes>([&](std::size_t i) HWY_ATTR { return row_at(r + i) + c * sizeof(T); },
                                 to + r * sizeof(T), &columns[first + c], streams);
    }
  }
}

// A store that fills a cache line need not read it from memory first, as an ordinary one does. That pays if
// the lines are scattered over more than a core's cache holds.
bool is_worth_streaming(const std::byte* to, std::size_t row_bytes, Starts columns) {
  constexpr std::int64_t kLeastSpanBytes = kMiB;
  std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(to) | row_bytes;
  for (const std::int64_t start : columns) bits |= start;
  return bits % kLineBytes == 0 && columns.back() - columns.front() >= kLeastSpanBytes &&
         columns[1] - columns[0] > static_cast<std::int64_t>(row_bytes);
}

template <class T, std::size_t kBytes = HWY_MIN(HWY_MAX_BYTES, kLineBytes)>
void transpose_typed(const std::byte* from, Starts rows, std::byte* to, Starts columns) {
  constexpr std::size_t kHeight = kBytes / sizeof(T);
  constexpr std::size_t kLineWidth = kLineBytes / sizeof(T);
  if constexpr (kBytes > 16) {
    if (rows.size() < kHeight) return transpose_typed<T, kBytes / 2>(from, rows, to, columns);
  }
  if (rows.size() < kHeight || columns.size() < 16 / sizeof(T))
    return transpose_elements<T>(from, rows, to, columns);
  const bool streams = is_worth_streaming(to, rows.size() * sizeof(T), columns);
  // Rows are often a multiple of 4 KiB apart, and would evict each other. So each line is read once, into
  // here.
  alignas(kLineBytes) std::byte lines[kBand * kLineBytes];
  for (std::size_t next_band = 0; next_band < rows.size(); next_band += kBand) {
    const std::size_t band = std::min(next_band, rows.size() - kHeight);
    const std::size_t height = std::min(kBand, rows.size() - band);
    std::byte* target = to + band * sizeof(T);
    if (columns.size() < kLineWidth) {
      transpose_band<T, kBytes>([&](std::size_t r) HWY_ATTR { return from + rows[band + r]; }, height, target,
                                columns, 0, columns.size(), streams);
      continue;
    }
    for (std::size_t next_column = 0; next_column < columns.size(); next_column += kLineWidth) {
      const std::size_t c = std::min(next_column, columns.size() - kLineWidth);
      for (std::size_t r = 0; r < height; ++r) {
        const std::byte* line = from + rows[band + r] + c * sizeof(T);
        __builtin_prefetch(line + 2 * kLineBytes, 0, 2);
        std::memcpy(&lines[r * kLineBytes], line, kLineBytes);
      }
      transpose_band<T, kBytes>([&](std::size_t r) HWY_ATTR { return &lines[r * kLineBytes]; }, height,
                                target, columns, c, kLineWidth, streams);
    }
  }
  if (streams) hwy::FlushStream();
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
