#include "kernel/checksum.h"

#include <isa-l/crc.h>

#include <algorithm>

namespace tensorferry {

std::uint32_t crc32c(Bytes bytes, std::uint32_t before) {
  std::uint32_t state = ~before;
  while (!bytes.empty()) {
    const auto count = static_cast<int>(std::min(std::ssize(bytes), kGiB));
    // ISA-L does not write to the buffer, though it does not declare so.
    state = crc32_iscsi(reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data())), count, state);
    bytes = bytes.subspan(count);
  }
  return ~state;
}

}  // namespace tensorferry
