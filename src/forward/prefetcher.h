// Brings matrices through memory in the order of their use: one load computes while the next is fetched.
#pragma once
#include <array>
#include <future>
#include <span>

#include "engine/arena.h"
#include "forward/matrix.h"
#include "tensorferry/options.h"

namespace tensorferry {

// Gets the data of the panels [first, last).
using PanelVisitor = std::function<void(const std::byte* data, std::int64_t first, std::int64_t last)>;

class WeightPrefetcher {
 public:
  // It holds two loads. What one load draws from a stored chunk is read together, so larger ones read less.
  WeightPrefetcher(std::int64_t load_bytes, const Resources& resources);

  // Forgets the matrices that were in line. Throws Error if a panel is larger than a load.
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
