#include "maxtext/numbering.h"

#include <algorithm>

#include "core/error.h"

namespace tensorferry {
namespace {

using Holds = Site::Holds;

std::vector<LayerSegment> segments_of(const LayerPlan& plan, std::int64_t leading) {
  const LayerPattern& pattern = *plan.pattern;
  const std::int64_t cycle = !pattern.has_cycle() ? 1 : plan.cycle > 0 ? plan.cycle : pattern.cycle;
  if (pattern.has_segments() ? plan.segments.empty() : cycle < 1) {
    throw advise(invalid("nothing tells how many layers there are in one block"), "",
                 "pass --model or --config");
  }
  return pattern.has_segments() ? plan.segments
                                : std::vector<LayerSegment>{{(plan.layers - leading) / cycle, cycle}};
}

// Sets the coordinates of the layer `at[kLayer]`, and the number of values that each of them has around it.
// Returns whether it is leading, trailing, local or global.
Holds find_part(const LayerPlan& plan, Coordinates& at, Coordinates& sizes) {
  using enum Coordinate;
  std::int64_t first = plan.pattern->has_leading() ? std::min(plan.leading, plan.layers) : 0;
  if (at[kLayer] < first) {
    at[kPosition] = at[kLayer];
    sizes[kPosition] = first;
    return Holds::kLeading;
  }
  for (const LayerSegment& segment : segments_of(plan, first)) {
    if (const std::int64_t offset = at[kLayer] - first; offset < segment.blocks * segment.cycle) {
      at[kBlock] = offset / segment.cycle;
      at[kPosition] = offset % segment.cycle;
      sizes[kBlock] = segment.blocks;
      sizes[kPosition] = segment.cycle;
      return at[kPosition] + 1 < segment.cycle ? Holds::kLocal : Holds::kGlobal;
    }
    first += segment.blocks * segment.cycle;
    ++at[kSegment];
  }
  at[kPosition] = at[kLayer] - first;
  sizes[kPosition] = plan.layers - first;
  return Holds::kTrailing;
}

bool holds_part(const Site& site, Holds part) {
  const bool is_outside = part == Holds::kLeading || part == Holds::kTrailing;
  return site.holds == part || site.holds == (is_outside ? Holds::kOutside : Holds::kBlocks);
}

}  // namespace

LayerPlace locate_layer(std::int64_t layer, const LayerPlan& plan, Layout layout) {
  if (layer >= plan.layers) return {};
  for (const Site& site : plan.pattern->sites(layout)) {
    Coordinates at;
    Coordinates sizes;
    at[Coordinate::kLayer] = layer;
    sizes[Coordinate::kLayer] = plan.layers;
    if (site.older || (site.holds != Holds::kAll && !holds_part(site, find_part(plan, at, sizes)))) continue;
    if (site.holds == Holds::kLocal) --sizes[Coordinate::kPosition];
    if (site.holds == Holds::kGlobal) sizes[Coordinate::kPosition] = 1;
    LayerPlace place{&site, at};
    for (const Coordinate which : site.stacks) place.stack.push_back(sizes[which]);
    return place;
  }
  return {};
}

Numbering::Numbering(const std::vector<Piece>& pieces, LayerPlan known) : plan_(std::move(known)) {
  using enum Coordinate;
  const LayerPattern& pattern = *plan_.pattern;
  if (!pattern.has_leading()) plan_.leading = 0;
  segments_ = pattern.has_segments() ? plan_.segments : std::vector<LayerSegment>{{0, plan_.cycle}};
  std::set<std::int64_t> outside;
  std::map<std::size_t, std::int64_t> stacked_cycles;  // a stack of positions shows the exact length
  for (const Piece& piece : pieces) {
    const Site& site = *piece.item->site;
    if (site.holds == Holds::kLeading) plan_.leading = std::max(plan_.leading, piece.at[kPosition] + 1);
    if (site.holds == Holds::kOutside && piece.item->needs_site()) outside.insert(piece.at[kLayer]);
    if (!site.is_in_blocks()) continue;
    const auto index = static_cast<std::size_t>(piece.at[kSegment]);
    if (index >= segments_.size()) segments_.resize(index + 1);
    segments_[index].blocks = std::max(segments_[index].blocks, piece.at[kBlock] + 1);
    if (!site.has(kPosition) && site.holds == Holds::kGlobal) continue;
    std::int64_t& cycle =
        std::ranges::count(site.stacks, kPosition) > 0 ? stacked_cycles[index] : segments_[index].cycle;
    cycle = std::max(cycle, piece.at[kPosition] + (site.holds == Holds::kLocal ? 2 : 1));
  }
  for (const auto& [index, cycle] : stacked_cycles) segments_[index].cycle = cycle;
  while (outside.contains(plan_.leading)) ++plan_.leading;

  if (pattern.has_segments()) {
    plan_.segments = segments_;
  } else if (LayerSegment& only = segments_.front(); pattern.has_cycle()) {
    plan_.cycle = only.cycle;
    if (only.blocks == 0 && only.cycle > 0)
      only.blocks = std::max<std::int64_t>(plan_.layers - plan_.leading, 0) / only.cycle;
  } else {
    only.cycle = 1;
  }
  starts_.push_back(plan_.leading);
  for (const LayerSegment& segment : segments_) {
    if (pattern.has_segments() && segment.blocks == 0) {
      throw advise(invalid("it has nothing of segment {}, so nothing tells which layers the later ones hold",
                           starts_.size() - 1),
                   "", "pass --model or --config");
    }
    starts_.push_back(starts_.back() + segment.blocks * segment.cycle);
  }
  plan_.layers = std::max(plan_.layers, starts_.back());
  for (const Piece& piece : pieces) plan_.layers = std::max(plan_.layers, layer_of(piece) + 1);
}

std::int64_t Numbering::layer_of(const Piece& piece) const {
  using enum Coordinate;
  const Site& site = *piece.item->site;
  if (site.has(kLayer)) return piece.at[kLayer];
  if (!site.is_in_blocks()) return (site.holds == Holds::kLeading ? 0 : starts_.back()) + piece.at[kPosition];
  const auto index = static_cast<std::size_t>(piece.at[kSegment]);
  const std::int64_t cycle = std::max<std::int64_t>(segments_[index].cycle, 1);
  return starts_[index] + piece.at[kBlock] * cycle +
         (site.holds == Holds::kGlobal ? cycle - 1 : piece.at[kPosition]);
}

}  // namespace tensorferry
