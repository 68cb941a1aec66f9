// One program for all targets: the variable FUZZ_TARGET picks one.
#include <cstdint>
#include <cstdlib>

#include "target.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const char* const name = std::getenv("FUZZ_TARGET");
  tensorferry::fuzz::Target::run(name != nullptr ? name : "", {data, data + size});
  return 0;
}
