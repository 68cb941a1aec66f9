// Supplies std::vector::append_range, which needs C++23.
#pragma once
#include <iterator>
#include <vector>

namespace tensorferry {

template <class T>
void append(std::vector<T>& list, std::vector<T> more) {
  list.insert(list.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
}

}  // namespace tensorferry
