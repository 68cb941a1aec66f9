// The budget allows each thread a decoder of the usual size. A file may ask for a larger one. Larger decoders
// share one allowance for the process, and one that exceeds all of it runs alone.
#pragma once
#include <cstdint>

namespace tensorferry {

// Waits until `bytes` are available, and holds them until it is destroyed, which must happen on the same
// thread.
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
