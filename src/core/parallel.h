// A parallel loop over independent iterations.
#pragma once
#include <cstddef>
#include <functional>

namespace tensorferry {

// Calls body(i) for each i below `count`. Rethrows the exception of the lowest i that threw.
void parallel_for(std::size_t count, int threads, const std::function<void(std::size_t)>& body);

}  // namespace tensorferry
