// Streams matrices through memory in the order of their use. The pass computes with one load of panels while
// the next load is fetched.
#pragma once
#include <array>
#include <future>
#include <span>

#include "engine/arena.h"
#include "forward/matrix.h"
#include "tensorferry/options.h"

namespace tensorferry {

// Is called with the data of the panels [first, last).
using PanelVisitor = std::function<void(const std::byte* data, std::int64_t first, std::int64_t last)>;

class WeightPrefetcher {
 public:
  // Allocates two loads. One load reads a stored chunk once for all its panels, so larger loads read less.
  WeightPrefetcher(std::int64_t load_bytes, const Resources& resources);

  // Replaces the previous schedule. Throws Error if a panel is larger than a load.
  void schedule(std::span<Matrix* const> matrices);
  void read(const Matrix& matrix, std::int64_t first, std::int64_t last, const PanelVisitor& visit);

 private:
  static constexpr std::size_t kNone = ~std::size_t{0};

  struct Part {
    const Matrix* matrix;
    std::int64_t first;
    std::int64_t last;
    std::size_t load;
    std::int64_t offset;
  };

  struct Slot {
    Arena memory;
    std::size_t load = kNone;
    std::shared_future<void> fetched;
  };

  Slot& fetch(std::size_t load);

  std::int64_t load_bytes_;
  Resources resources_;
  std::vector<Part> scheduled_;
  std::array<Slot, 2> slots_;
};

}  // namespace tensorferry
