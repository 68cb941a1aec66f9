// Data counts as damaged only if a second read confirms it: a network, a cache or a disk may give one bad
// answer.
#pragma once
#include "tensorferry/error.h"

namespace tensorferry {

// Calls `read`, and calls it once more if it finds damage. What the second call throws is passed on.
template <class Read>
auto with_second_read(const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kDamaged) throw;
  }
  return read();
}

}  // namespace tensorferry
