#include "view/merge.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <functional>
#include <mutex>

#include "core/error.h"
#include "core/text.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

using Table = std::shared_ptr<const std::vector<float>>;

// Caches tables of factors and of scales. Readers share each for as long as one holds it, and a little
// longer.
class Tables {
 public:
  using Key = std::pair<std::uint64_t, Shape>;  // the array's serial number, and which of its tables

  Table get(const Key& key, std::int64_t size, const std::function<void(std::span<float>)>& fill) {
    const std::shared_ptr<Entry> entry = find(key, size);
    const std::scoped_lock lock(entry->mutex);
    if (entry->values.empty()) {
      std::vector<float> values(size);
      fill(values);
      entry->values = std::move(values);
    }
    return {entry, &entry->values};
  }

 private:
  static constexpr std::int64_t kKeptFloats = kMiB;
  static constexpr std::int64_t kEntryFloats = 128;  // what an entry costs beside its values

  struct Entry {
    std::mutex mutex;
    std::vector<float> values;
  };
  struct Recent {
    Key key;
    std::int64_t size;
    std::shared_ptr<Entry> entry;
  };

  std::shared_ptr<Entry> find(const Key& key, std::int64_t size) {
    const std::scoped_lock lock(mutex_);
    if (auto known = known_[key].lock()) return known;
    auto entry = std::make_shared<Entry>();
    known_[key] = entry;
    while (kept_ > kKeptFloats) {
      const Key oldest = recent_.front().key;
      kept_ -= recent_.front().size;
      recent_.pop_front();
      if (known_[oldest].expired()) known_.erase(oldest);
    }
    kept_ += recent_.emplace_back(Recent{key, size + kEntryFloats, entry}).size;
    return entry;
  }

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Entry>> known_;
  std::deque<Recent> recent_;
  std::int64_t kept_ = 0;
};

std::mutex sharing;
std::weak_ptr<Tables> live_tables;
// A forked child makes tables of its own, since a thread of the parent may have been using these.
[[maybe_unused]] const int kTablesAtFork = ::pthread_atfork([] { sharing.lock(); }, [] { sharing.unlock(); },
                                                            [] {
                                                              live_tables.reset();
                                                              sharing.unlock();
                                                            });

// Returns the cache that all live merged arrays share.
std::shared_ptr<Tables> shared_tables() {
  const std::scoped_lock lock(sharing);
  std::shared_ptr<Tables> tables = live_tables.lock();
  if (!tables) live_tables = tables = std::make_shared<Tables>();
  return tables;
}

// Calls visit(index, done, count) for each run along the last axis in `count` elements of a chunk, from its
// element `first` on. `index` is in the array, and padding is skipped.
void for_each_line(const Grid& grid, const Box& chunk, std::int64_t first, std::int64_t count,
                   const auto& visit) {
  const std::size_t last = grid.cell.size() - 1;
  Shape index = chunk.origin;
  for (std::size_t axis = last + 1; axis-- > 0; first /= grid.cell[axis])
    index[axis] += first % grid.cell[axis];
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t run = std::min(chunk.origin[last] + grid.cell[last] - index[last], count - done);
    if (std::ranges::equal(index, grid.shape, std::less<>()))
      visit(index, done, std::min(run, grid.shape[last] - index[last]));
    done += run;
    index[last] = chunk.origin[last];
    for (std::size_t axis = last; axis-- > 0 && ++index[axis] == chunk.origin[axis] + grid.cell[axis];)
      index[axis] = chunk.origin[axis];
  }
}

bool holds_line(const Box& box, const Shape& index) {
  for (std::size_t axis = 0; axis + 1 < index.size(); ++axis) {
    if (index[axis] < box.origin[axis] || index[axis] >= box.origin[axis] + box.shape[axis]) return false;
  }
  return true;
}

// The quantization scales of a box that splits no group.
struct Scales {
  Box box;
  Shape strides;
  std::int64_t start = 0;  // what the groups of the box's origin add up to
  Table table;
};

class Merged final : public Source {
 public:
  Merged(const Tensor& weight, const Source& base, Merge merge)
      : Source(base.name(), merge.dtype, base.grid(), base.access()),
        weight_(weight),
        base_(base),
        merge_(std::move(merge)),
        format_{base.dtype(), merge_.dtype} {
    static std::atomic<std::uint64_t> count = 0;
    serial_ = ++count;
    if (merge_.quantizer) format_ = {base.dtype(), merge_.dtype, *merge_.quantizer, merge_.groupings.back()};
  }

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    return std::make_unique<Reader>(*this, chunk);
  }

  [[nodiscard]] bool is_remote() const override { return base_.is_remote(); }
  void locate(std::int64_t chunk, std::int64_t offset, std::int64_t length,
              std::vector<Extent>& out) const override {
    const std::int64_t from_size = size_of(format_.from);
    const std::int64_t to_size = size_of(format_.to);
    base_.locate(chunk, offset / to_size * from_size, length / to_size * from_size, out);
  }
  [[nodiscard]] bool has(std::int64_t chunk) const override { return base_.has(chunk); }

  [[nodiscard]] std::int64_t survey() const override {
    std::vector<const Source*> sources{&base_};
    for (const Factors& factors : merge_.members) {
      if (!factors.rows) continue;
      factors.rows.node().collect(sources);
      factors.columns.node().collect(sources);
    }
    std::ranges::sort(sources);
    sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
    std::int64_t filled = 0;
    for (const Source* source : sources) filled += source->survey();
    return filled;
  }

 private:
  class Reader final : public ChunkReader {
   public:
    Reader(const Merged& array, std::int64_t chunk)
        : array_(array),
          box_(array.grid().box(chunk)),
          base_(array.base_.open(chunk)),
          members_(array.strides(Merge::Axis::kMember)),
          rows_(array.strides(Merge::Axis::kRow)),
          columns_(array.strides(Merge::Axis::kColumn)) {}

    void expect(std::int64_t offset, std::int64_t length) override {
      const std::int64_t from_size = size_of(array_.format_.from);
      const std::int64_t to_size = size_of(array_.format_.to);
      base_->expect(offset / to_size * from_size, length / to_size * from_size);
    }

    void read(std::int64_t offset, MutableBytes out) override {
      const std::int64_t from_size = size_of(array_.format_.from);
      const std::int64_t to_size = size_of(array_.format_.to);
      const std::int64_t all = std::ssize(out) / to_size;
      for (std::int64_t done = 0, count = 0; done < all; done += count) {
        count = std::min(kWindowBytes / from_size, all - done);
        std::byte* to = &out[done * to_size];
        if (from_size != to_size) window_.resize(count * from_size);
        std::byte* from = from_size != to_size ? window_.data() : to;
        base_->read((offset / to_size + done) * from_size, MutableBytes(from, count * from_size));
        for_each_line(array_.grid(), box_, offset / to_size + done, count,
                      [&](const Shape& index, std::int64_t at, std::int64_t run) {
                        add_line({from + at * from_size, to + at * to_size, index.back(), run}, index);
                      });
        flush();
      }
    }

    void finish() override { base_->finish(); }

   private:
    void add_line(Line line, const Shape& index) {
      const std::int64_t member = dot(index, members_);
      if (const Factors& factors = array_.merge_.members[member]; factors.rows) {
        Table& table = factors_[member];
        if (!table) table = array_.factors_of(member);
        line.rank = factors.rank();
        line.stride = right_stride(factors);
        line.scale = static_cast<float>(factors.scale);
        line.right = table->data() + dot(index, columns_);
        line.left = table->data() + line.rank * (line.stride + dot(index, rows_));
        if (array_.merge_.quantizer) line.scales = scales_at(index);
      }
      lines_.push_back(line);
    }

    const float* scales_at(const Shape& index) {
      if (scales_.empty() || !holds_line(scales_.back().box, index))
        scales_.push_back(array_.scales_around(box_, index));
      return scales_.back().table->data() + array_.place_in(scales_.back(), index);
    }

    void flush() {
      if (!std::ranges::is_sorted(lines_, {}, &Line::right)) std::ranges::sort(lines_, {}, &Line::right);
      merge_lines(lines_, array_.format_);
      lines_.clear();
      if (!scales_.empty()) scales_.erase(scales_.begin(), scales_.end() - 1);
    }

    const Merged& array_;
    Box box_;
    std::unique_ptr<ChunkReader> base_;
    Shape members_, rows_, columns_;
    std::map<std::int64_t, Table> factors_;
    std::vector<Scales> scales_;  // the scales that lines_ point into
    std::vector<Line> lines_;
    std::vector<std::byte> window_;
  };

  // Returns the strides that turn an index into its member, its row or its column.
  [[nodiscard]] Shape strides(Merge::Axis kind) const {
    Shape result(merge_.axes.size(), 0);
    std::int64_t stride = 1;
    for (std::size_t axis = result.size(); axis-- > 0;) {
      if (merge_.axes[axis] == kind) result[axis] = std::exchange(stride, stride * grid().shape[axis]);
    }
    return result;
  }

  // Returns a stride of an odd number of cache lines, so that the rows do not evict each other.
  static std::int64_t right_stride(const Factors& factors) {
    return round_up(factors.columns.shape()[0] + kRightSlack, 32) + 16;
  }

  // Returns a table with the transposed `columns` factor, followed by the `rows` factor.
  [[nodiscard]] Table factors_of(std::int64_t member) const {
    const Factors& factors = merge_.members[member];
    const Shape right{factors.rank(), right_stride(factors)};
    return tables_->get(
        {serial_, {member}}, volume(right) + volume(factors.rows.shape()), [&](std::span<float> table) {
          const Tensor columns = transpose(cast(factors.columns, DType::kFloat32), {{1, 0}});
          const Tensor padding = zeros(DType::kFloat32, {right[0], right[1] - columns.shape()[1]});
          naming("its adapter", [&] {
            read_box(concat({{columns, padding}}, 1), whole(right), std::as_writable_bytes(table).data());
            read_box(cast(factors.rows, DType::kFloat32), whole(factors.rows.shape()),
                     std::as_writable_bytes(table.subspan(volume(right))).data());
          });
        });
  }

  [[nodiscard]] std::int64_t place_in(const Scales& scales, const Shape& index) const {
    std::int64_t place = -scales.start;
    for (std::size_t axis = 0; axis < index.size(); ++axis)
      place += merge_.groupings[axis].group_of(index[axis]) * scales.strides[axis];
    return place;
  }

  // Returns the scales of the entire chunk if it is read in full, and otherwise those of a few rows around
  // `index`.
  [[nodiscard]] Scales scales_around(const Box& chunk, const Shape& index) const {
    Scales scales{chunk};
    Box& box = scales.box;
    const std::int64_t band_values = is_remote() ? 2 * kRemoteRunBytes : kWindowBytes / 2;
    const Shape band = slab_shape(chunk.shape, std::max(band_values, chunk.shape.back()));
    Shape counts(index.size());
    for (std::size_t axis = 0; axis < index.size(); ++axis) {
      const auto [tile, period] = merge_.groupings[axis];
      std::int64_t start = chunk.origin[axis];
      std::int64_t stop = start + chunk.shape[axis];
      if (access() == Access::kRandom) {
        start = index[axis] - (index[axis] - start) % band[axis];
        stop = std::min(start + band[axis], stop);
      }
      const bool repeats = period < grid().shape[axis];
      box.origin[axis] = repeats ? 0 : start / tile * tile;
      box.shape[axis] = (repeats ? grid().shape[axis] : round_up(stop, tile)) - box.origin[axis];
      counts[axis] = std::min(box.shape[axis], period) / tile;
    }
    scales.strides = strides_of(counts);
    scales.start = place_in(scales, box.origin);
    Shape key = box.origin;
    key.insert(key.end(), box.shape.begin(), box.shape.end());
    scales.table = tables_->get({serial_, key}, volume(counts), [&](std::span<float> table) {
      Transfers parts;
      lower(stored({std::shared_ptr<void>(), &base_}), box, box.shape, 0, parts);
      for (const Transfer& part : parts) measure(part.chunk, part.walk.hull(), scales, table.data());
      scale_maxima(table, *merge_.quantizer);
    });
    return scales;
  }

  // Updates `maxima` with the magnitudes of the weights in `part` of a chunk.
  void measure(std::int64_t chunk, const Box& part, const Scales& scales, float* maxima) const {
    const std::int64_t size = size_of(format_.from);
    const Shape strides = strides_of(grid().cell);
    const Box box = grid().box(chunk);
    const std::int64_t first = dot(part.origin, strides);
    const std::int64_t end = first + dot(part.shape, strides) - dot(Shape(strides.size(), 1), strides) + 1;
    const std::unique_ptr<ChunkReader> reader = base_.open(chunk);
    reader->expect(first * size, (end - first) * size);
    const auto window = std::make_unique_for_overwrite<std::array<std::byte, kWindowBytes>>();
    for (std::int64_t done = first, count = 0; done < end; done += count) {
      count = std::min(kWindowBytes / size, end - done);
      reader->read(done * size, MutableBytes(window->data(), count * size));
      for_each_line(grid(), box, done, count, [&](Shape index, std::int64_t at, std::int64_t run) {
        const std::int64_t line = index.back();
        const std::int64_t stop = std::min(line + run, scales.box.origin.back() + scales.box.shape.back());
        const std::int64_t start = index.back() = std::max(line, scales.box.origin.back());
        if (start >= stop || !holds_line(scales.box, index)) return;
        raise_maxima(window->data() + (at + start - line) * size, start, stop - start, format_,
                     maxima + place_in(scales, index));
      });
    }
    reader->finish();
  }

  Tensor weight_;  // keeps base_ alive
  const Source& base_;
  Merge merge_;
  LineFormat format_;
  std::uint64_t serial_ = 0;
  std::shared_ptr<Tables> tables_ = shared_tables();
};

}  // namespace

Shape stored_origin(const Tensor& view) {
  Transfers found;
  view.node().lower({Shape(view.rank(), 0)}, {}, found);
  Shape origin = found.front().source->grid().box(found.front().chunk).origin;
  std::ranges::transform(origin, found.front().walk.origin, origin.begin(), std::plus<>());
  return origin;
}

Tensor merged(const Tensor& weight, Merge merge) {
  const Source& base = source_of(weight);
  for (const DType dtype : {base.dtype(), merge.dtype}) {
    if (is_wide_float(dtype) && dtype != DType::kFloat64) continue;
    throw invalid("{} is {}, and an adapter is merged only into bfloat16, float16 or float32",
                  printable(base.name()), name_of(dtype));
  }
  return stored(std::make_shared<Merged>(weight, base, std::move(merge)));
}

}  // namespace tensorferry
