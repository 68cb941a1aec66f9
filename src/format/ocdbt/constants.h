// Numbers that OCDBT's specification, or TensorStore's reading of it, fixes.
#pragma once
#include <string_view>

#include "core/box.h"

namespace tensorferry::ocdbt {

inline constexpr std::string_view kManifestMagic = "\x0c\xdb\x3a\x2a";
inline constexpr std::string_view kNodeMagic = "\x0c\xdb\x20\xde";

// A header holds the magic number, the length in 8 bytes, the version and the compression.
inline constexpr std::int64_t kHeaderBytes = 14;

inline constexpr std::int64_t kMaxEntries = 1 << 20;
inline constexpr std::int64_t kMaxKeyBytes = 65535;
inline constexpr std::int64_t kMaxInlineBytes = kMiB;

// Limits the keys of an entire tree. This limit is our own.
inline constexpr std::int64_t kMaxKeys = 1 << 24;

}  // namespace tensorferry::ocdbt
