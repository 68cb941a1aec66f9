// Supplies std::vector::append_range and std::ranges::to, which need C++23.
#pragma once
#include <functional>
#include <iterator>
#include <vector>

namespace tensorferry {

template <class T>
void append(std::vector<T>& list, std::vector<T> more) {
  list.insert(list.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
}

// Returns what `make` gives for each element of `range`.
template <class Range, class Make>
auto mapped(Range&& range, const Make& make) {
  std::vector<std::decay_t<decltype(std::invoke(make, *std::begin(range)))>> list;
  list.reserve(std::size(range));
  for (auto&& element : range) list.push_back(std::invoke(make, element));
  return list;
}

}  // namespace tensorferry
