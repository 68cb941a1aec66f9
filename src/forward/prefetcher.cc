#include "forward/prefetcher.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "engine/fill.h"
#include "kernel/product.h"

namespace tensorferry {

WeightPrefetcher::WeightPrefetcher(std::int64_t load_bytes, const Resources& resources)
    : load_bytes_(load_bytes), resources_(resources), slots_{{{Arena(load_bytes)}, {Arena(load_bytes)}}} {}

void WeightPrefetcher::schedule(std::span<Matrix* const> matrices) {
  for (Slot& slot : slots_) {
    slot.fetched = {};
    slot.load = kNone;
  }
  scheduled_.clear();
  std::size_t load = 0;
  std::int64_t used = 0;
  for (Matrix* matrix : matrices) {
    const std::int64_t each = matrix->panel_bytes();
    if (each > load_bytes_) {
      throw advise(invalid("{} is read {} at a time, and the budget leaves room for {}",
                           printable(matrix->name), format_bytes(each), format_bytes(load_bytes_)),
                   {}, "give a larger --memory");
    }
    matrix->prefetcher = this;
    matrix->first_part = scheduled_.size();
    for (std::int64_t first = 0; first < matrix->panel_count(); first = scheduled_.back().last) {
      if (used + each > load_bytes_) {
        ++load;
        used = 0;
      }
      const std::int64_t count = std::min(matrix->panel_count() - first, (load_bytes_ - used) / each);
      scheduled_.push_back({matrix, first, first + count, load, used});
      used += count * each;
    }
  }
}

WeightPrefetcher::Slot& WeightPrefetcher::fetch(std::size_t load) {
  Slot& slot = slots_.at(load % 2);
  if (slot.load == load) return slot;
  slot.fetched = {};  // Waits for a fetch that is under way.
  slot.load = load;
  slot.fetched = std::async(std::launch::async, [this, load, memory = slot.memory.all()] {
    std::vector<Request> requests;
    for (const Part& part : scheduled_) {
      if (part.load != load) continue;
      const Matrix& matrix = *part.matrix;
      const std::int64_t count = part.last - part.first;
      requests.push_back({&matrix.panels,
                          {{part.first, 0, 0}, {count, matrix.panel_rows(), kPanelWidth}},
                          memory.subspan(part.offset, count * matrix.panel_bytes())});
    }
    fill(requests, resources_);
  });
  return slot;
}

void WeightPrefetcher::read(const Matrix& matrix, std::int64_t first, std::int64_t last,
                            const PanelVisitor& visit) {
  for (const Part& part : std::span(scheduled_).subspan(matrix.first_part)) {
    if (part.matrix != &matrix || part.first >= last) break;
    if (part.last <= first) continue;
    const Slot& slot = fetch(part.load);
    slot.fetched.get();
    if (part.load < scheduled_.back().load) fetch(part.load + 1);
    const std::int64_t start = std::max(first, part.first);
    visit(&slot.memory.all()[part.offset + (start - part.first) * matrix.panel_bytes()], start,
          std::min(last, part.last));
  }
}

}  // namespace tensorferry
