// The budget has room on each thread for a decoder of the usual size. A file may ask for a larger one: those
// share one allowance for the process, and one that is larger than all of it runs alone.
#pragma once
#include <cstdint>

namespace tensorferry {

// Waits for `bytes`, and holds them until it is dropped, on the same thread.
class DecoderMemory {
 public:
  explicit DecoderMemory(std::int64_t bytes);
  DecoderMemory(const DecoderMemory&) = delete;
  ~DecoderMemory();

  [[nodiscard]] bool is_usual() const { return extra_ == 0; }

 private:
  std::int64_t extra_;
};

}  // namespace tensorferry
