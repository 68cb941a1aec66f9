#include "format/safetensors/quantizing_writer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

#include "core/error.h"
#include "core/lists.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/safetensors/header.h"
#include "format/safetensors/shards.h"
#include "format/tiling.h"
#include "kernel/checksum.h"
#include "kernel/float_bits.h"

namespace tensorferry::safetensors {
namespace {

// A band's words are a checksum for each of its outputs, and then these two, which hold floats.
constexpr std::int64_t kChangeWord = 3;
constexpr std::int64_t kNormWord = 4;
constexpr std::int64_t kBandWords = 5;

constexpr std::int64_t kUsualBandBytes = 4 * kMiB;
constexpr std::int64_t kMostBandBytes = 13 * kMiB;
// Fewer codes than this would not be worth a direct write.
constexpr std::int64_t kLeastCodeBytes = 384 * kKiB;
constexpr std::int64_t kMostHeldBytes = 2 * kMiB;
constexpr std::int64_t kHeldPieceBytes = 128;  // what holding a piece costs besides its own bytes
constexpr std::int64_t kTailPartBytes = 8 * kMiB;

// Returns how many rows a band has. Like a slab it ends where a chunk of the source does, if it can do so
// between two blocks.
std::int64_t band_rows(const Tensor& weight, const BlockRule& rule) {
  const std::int64_t block_rows = rule.rows;
  const std::int64_t rows = weight.shape()[0];
  const std::int64_t slab = slabs_for(weight).cell[0];
  const std::int64_t usual =
      slab * ceil_div(kLeastCodeBytes, ceil_div(slab * weight.shape()[1] * rule.bits(), 8));
  if (usual % block_rows == 0 || usual >= rows) return std::min(usual, rows);
  const std::int64_t seam = chunk_shape_in(weight)[0];
  if (seam == rows) return std::min(std::max(usual / block_rows, std::int64_t{1}) * block_rows, rows);
  const std::int64_t period = std::lcm(seam, block_rows);
  const std::int64_t row_bytes = weight.bytes() / rows;
  const auto misfit = [&](std::int64_t count) {
    return std::abs(std::log(static_cast<double>(count * row_bytes) / kUsualBandBytes));
  };
  std::int64_t best = block_rows;
  for (std::int64_t count = best; count <= period && count * row_bytes <= kMostBandBytes;
       count += block_rows) {
    if (period % count == 0 && misfit(count) < misfit(best)) best = count;
  }
  return std::min(best, rows);
}

using Stored = QuantizingWriter::Stored;

std::int64_t stored_bytes(const Stored& tensor) { return volume(tensor.slabs.shape) * size_of(tensor.dtype); }

std::int64_t slab_bytes(const Stored& tensor, std::int64_t slab) {
  return volume(tensor.slabs.box(slab).shape) * size_of(tensor.dtype);
}

std::int64_t slab_offset(const Stored& tensor, std::int64_t slab) {
  return tensor.offset +
         dot(tensor.slabs.box(slab).origin, strides_of(tensor.slabs.shape, size_of(tensor.dtype)));
}

// A tensor of an odd size would leave the wider scales after it unaligned.
bool is_in_tail(const Stored& tensor) { return tensor.part > 0 || stored_bytes(tensor) % 8 != 0; }

}  // namespace

QuantizingWriter::QuantizingWriter(const Tree& tree, SchemePlan plan, const Store::Traits& traits)
    : Writer(traits), plan_(std::move(plan)) {
  const auto assigned = assign_shards(tree, false, [&](const Leaf& leaf) {
    const std::string name = join(leaf.path);
    if (!plan_.weights.contains(name)) return leaf.tensor.bytes();
    std::int64_t bytes = 0;
    for (const WeightPart& part : parts_of_weight(plan_, name, leaf.tensor))
      bytes += volume(part.type.shape) * size_of(part.type.dtype);
    return bytes;
  });
  for (const auto& leaves : assigned) add_shard(shard_name(shards_.size(), assigned.size()), leaves);
  TensorQuota quota;
  std::set<std::string_view> seen;
  for (const Stored& tensor : stored_) {
    quota.add(tensor.name);
    if (!seen.insert(tensor.name).second)
      throw invalid("two paths would share the stored name {}", printable(tensor.name));
  }
}

std::vector<Stored> QuantizingWriter::outputs_of(const Leaf& leaf, std::size_t input) const {
  const std::string name = join(leaf.path);
  if (!plan_.weights.contains(name)) return {{name, leaf.tensor.dtype(), slabs_for(leaf.tensor), input, 0}};
  const std::int64_t block_rows = scheme().rule.rows;
  const std::int64_t rows = band_rows(leaf.tensor, scheme().rule);
  std::vector<Stored> outputs;
  for (WeightPart& part : parts_of_weight(plan_, name, leaf.tensor)) {
    Grid slabs = one_cell(part.type.shape);
    if (part.role == WeightPart::Role::kCodes) slabs.cell[0] = rows;
    if (part.role == WeightPart::Role::kScales) slabs.cell[0] = ceil_div(rows, block_rows);
    outputs.push_back({std::move(part.name), part.type.dtype, std::move(slabs), input, outputs.size()});
  }
  return outputs;
}

void QuantizingWriter::add_input(const Leaf& leaf) {
  add_tensor(leaf);
  Input& input = inputs_.emplace_back();
  if (const auto found = plan_.weights.find(names().back()); found != plan_.weights.end()) {
    input.siblings = found->second;
    sibling_sets_[found->second].push_back(inputs_.size() - 1);
  }
}

void QuantizingWriter::add_shard(const std::string& name, const std::vector<const Leaf*>& leaves) {
  std::vector<Stored> outputs;
  for (std::size_t i = 0; i < leaves.size(); ++i) append(outputs, outputs_of(*leaves[i], i));
  std::ranges::stable_sort(outputs, {}, [](const Stored& tensor) {
    return std::pair(is_in_tail(tensor), alignment_rank(tensor.dtype, stored_bytes(tensor)));
  });

  // The inputs are numbered in the order of their first outputs.
  const std::size_t first_input = inputs_.size();
  std::vector<std::size_t> numbers(leaves.size());
  std::vector<TensorEntry> entries;
  std::int64_t data_bytes = 0;
  for (Stored& tensor : outputs) {
    entries.push_back({tensor.name, tensor.dtype, tensor.slabs.shape, data_bytes, stored_bytes(tensor)});
    tensor.offset = std::exchange(data_bytes, data_bytes + stored_bytes(tensor));
    if (tensor.part > 0) continue;
    numbers[tensor.input] = inputs_.size();
    add_input(*leaves[tensor.input]);
    Input& input = inputs_.back();
    input.bands = input.siblings ? Grid{tensors().back().shape(), tensors().back().shape()} : tensor.slabs;
    if (input.siblings) input.bands.cell[0] = tensor.slabs.cell[0];
    input.first_band = std::ssize(words_) / kBandWords;
    words_.resize(words_.size() + input.bands.size() * kBandWords);
  }

  Shard& shard = shards_.emplace_back(Shard{add_file(name), encode_head(entries), stored_.size()});
  for (Stored& tensor : outputs) {
    tensor.offset += std::ssize(shard.head);
    tensor.input = numbers[tensor.input];
    std::vector<const Stored*>& siblings = inputs_[tensor.input].outputs;
    const Stored& added = stored_.emplace_back(std::move(tensor));
    siblings.resize(std::max(siblings.size(), added.part + 1));
    siblings[added.part] = &added;
  }
  shard.end_stored = stored_.size();
  add_runs(shard, first_input);
  expect_tail(shard);
}

// What is left of the body after its last full part goes to the tail.
void QuantizingWriter::add_runs(Shard& shard, std::size_t first_input) {
  const std::int64_t least = traits().min_part_bytes;
  shard.first_unit = unit_count();
  shard.head_apart = std::ssize(shard.head) >= least;
  if (shard.head_apart) shard.file.expect(std::ssize(shard.head));
  std::int64_t bytes = shard.head_apart ? 0 : std::ssize(shard.head);
  Run run{shards_.size() - 1, first_input < inputs_.size() ? inputs_[first_input].first_band : 0, 0, 0};
  bool is_body = true;
  const auto close_run = [&] {
    if (run.bands == 0) return;
    run.body_bytes = is_body && bytes >= least ? bytes : 0;
    runs_.push_back(run);
    add_unit(&shard.file, run.body_bytes);
    run.first_band += std::exchange(run.bands, 0);
    bytes = 0;
  };
  for (const Input& input : std::span(inputs_).subspan(first_input)) {
    const Stored& first = *input.outputs[0];
    if (is_body && is_in_tail(first)) {
      close_run();
      is_body = false;
    }
    const std::int64_t needed = is_body ? least : 0;
    for (std::int64_t band = 0, count = input.bands.size(); band < count; ++band) {
      const std::int64_t more = slab_bytes(first, band);
      if ((more >= kSmallBytes || bytes >= kPackBytes) && bytes >= needed) close_run();
      bytes += more;
      ++run.bands;
      if (more >= kSmallBytes && bytes >= needed) close_run();
    }
  }
  close_run();
  shard.end_unit = unit_count();
  shard.tail = shard.file.size();
}

// A file is finished by its last part. Each slab of the tail counts as one, so that finish() makes the last.
void QuantizingWriter::expect_tail(Shard& shard) {
  std::int64_t size = std::ssize(shard.head);
  for (std::size_t i = shard.first_stored; i < shard.end_stored; ++i) {
    size += stored_bytes(stored_[i]);
    if (leaves_shares() || !is_in_tail(stored_[i])) continue;
    for (std::int64_t slab = 0, count = stored_[i].slabs.size(); slab < count; ++slab)
      shard.file.expect(slab_bytes(stored_[i], slab));
  }
  while (shard.file.size() < size) shard.file.expect(std::min(kTailPartBytes, size - shard.file.size()));
}

std::size_t QuantizingWriter::input_of(std::int64_t band) const {
  return std::ranges::upper_bound(inputs_, band, {}, &Input::first_band) - inputs_.begin() - 1;
}

std::int64_t QuantizingWriter::head_bytes_in(std::int64_t number) const {
  const Run& run = runs_[number];
  return run.body_bytes > 0 && place(number).offset == 0 ? std::ssize(shards_[run.shard].head) : 0;
}

std::int64_t QuantizingWriter::word_of(const Stored& tensor, std::int64_t slab) const {
  return (inputs_[tensor.input].first_band + slab) * kBandWords + static_cast<std::int64_t>(tensor.part);
}

std::span<std::uint32_t> QuantizingWriter::words(std::int64_t number) {
  return std::span(words_).subspan(runs_[number].first_band * kBandWords, runs_[number].bands * kBandWords);
}

std::vector<QuantizingWriter::Piece> QuantizingWriter::pieces_of(std::int64_t number) const {
  const Run& run = runs_[number];
  std::vector<Piece> pieces;
  std::int64_t offset = head_bytes_in(number);
  for (const bool is_first : {true, false}) {
    for (std::int64_t band = run.first_band; band < run.first_band + run.bands; ++band) {
      const Input& input = inputs_[input_of(band)];
      const std::int64_t slab = band - input.first_band;
      for (const Stored* tensor : input.outputs) {
        if ((tensor->part == 0) != is_first || slab >= tensor->slabs.size()) continue;
        pieces.push_back({tensor, slab, offset, slab_bytes(*tensor, slab)});
        offset += pieces.back().bytes;
      }
    }
  }
  return pieces;
}

// The buffer has the bands, from where the unit starts in a page, and then space for their scales.
Unit QuantizingWriter::unit(std::int64_t number) const {
  Unit unit{.bytes = place(number).offset % kPageBytes + head_bytes_in(number)};
  for (const Piece& piece : pieces_of(number)) {
    if (piece.tensor->part > 0) {
      unit.bytes += piece.bytes;
      continue;
    }
    const std::size_t tensor = piece.tensor->input;
    const Box box = inputs_[tensor].bands.box(piece.slab);
    unit.segments.push_back({tensor, box, box.shape, unit.bytes});
    unit.bytes += volume(box.shape) * size_of(tensors()[tensor].dtype());
  }
  return unit;
}

float QuantizingWriter::global_scale_of(std::size_t tensor) const {
  if (scheme().rule.kind != CodeKind::kNvFloat4) return 1;
  const std::vector<std::size_t>& siblings = sibling_sets_.at(inputs_[tensor].siblings.value());
  float largest = 0;
  for (const std::size_t sibling : siblings) largest = std::max(largest, largest_.at(sibling));
  return global_scale_for(largest, tensors()[siblings.front()].dtype());
}

// `outputs` has a place for each part that the band gives.
void QuantizingWriter::encode_band(const Segment& segment, const std::byte* values,
                                   std::span<std::byte* const> outputs) {
  const Tensor& tensor = tensors()[segment.tensor];
  const Input& input = inputs_[segment.tensor];
  if (!input.siblings) {
    if (outputs[0] != values)
      std::memmove(outputs[0], values, volume(segment.box.shape) * size_of(tensor.dtype()));
    return;
  }
  const float global_scale = global_scale_of(segment.tensor);
  const SquareSums sums = quantize_band({values, tensor.dtype(), segment.box.shape[0], segment.box.shape[1]},
                                        scheme().rule, global_scale, outputs[0], outputs[1]);
  const std::int64_t first_word = word_of(*input.outputs[0], input.bands.number_at(segment.box.origin));
  words_[first_word + kChangeWord] = bits_of(static_cast<float>(std::sqrt(sums.changes)));
  words_[first_word + kNormWord] = bits_of(static_cast<float>(std::sqrt(sums.values)));
  if (outputs.size() < 3) return;
  if (scheme().rule.kind == CodeKind::kNvFloat4) {
    std::memcpy(outputs[2], &global_scale, sizeof global_scale);
  } else {
    std::memcpy(outputs[2], tensor.shape().data(), 2 * sizeof(std::int64_t));
  }
}

Bytes QuantizingWriter::encode(std::int64_t number, MutableBytes buffer) {
  const std::vector<Segment> bands = unit(number).segments;
  const std::vector<Piece> pieces = pieces_of(number);
  const std::int64_t start = place(number).offset % kPageBytes;
  const MutableBytes encoded = buffer.subspan(start, pieces.back().offset + pieces.back().bytes);
  std::memcpy(encoded.data(), shards_[runs_[number].shard].head.data(), head_bytes_in(number));
  // The scales wait at the end of the buffer until the last band has made way for them.
  std::byte* const parked = buffer.data() + buffer.size() - encoded.size();
  auto other = pieces.begin() + std::ssize(bands);
  for (std::size_t i = 0; i < bands.size(); ++i) {
    std::vector<std::byte*> outputs{&encoded[pieces[i].offset]};
    for (; other != pieces.end() && other->tensor->input == bands[i].tensor && other->slab == pieces[i].slab;
         ++other)
      outputs.push_back(parked + other->offset);
    encode_band(bands[i], &buffer[bands[i].offset], outputs);
  }
  const std::int64_t codes_end = pieces[bands.size() - 1].offset + pieces[bands.size() - 1].bytes;
  std::memmove(encoded.data() + codes_end, parked + codes_end, std::ssize(encoded) - codes_end);
  for (const Piece& piece : pieces)
    words_[word_of(*piece.tensor, piece.slab)] = crc32c(encoded.subspan(piece.offset, piece.bytes));
  return encoded;
}

Location QuantizingWriter::share_file(std::int64_t number) const {
  return staging().journal() / fmt::format("tail/{}", number);
}

Bytes QuantizingWriter::write_apart(std::int64_t number, Bytes encoded) {
  const Run& run = runs_[number];
  if (leaves_shares()) {
    if (std::ssize(encoded) > run.body_bytes) write_file(share_file(number), encoded.subspan(run.body_bytes));
    return encoded.first(run.body_bytes);
  }
  bool is_full = false;
  for (const Piece& piece : pieces_of(number)) {
    if (piece.offset < run.body_bytes) continue;
    const Bytes bytes = encoded.subspan(piece.offset, piece.bytes);
    const std::int64_t offset = slab_offset(*piece.tensor, piece.slab);
    if (piece.bytes > kMostHeldBytes / 4) {
      shards_[run.shard].file.write(staging(), offset, bytes);
      continue;
    }
    const std::scoped_lock lock(holding_);
    held_[{run.shard, offset}].assign(bytes.begin(), bytes.end());
    held_bytes_ += piece.bytes + kHeldPieceBytes;
    is_full = held_bytes_ >= kMostHeldBytes;
  }
  if (is_full) write_held();
  return encoded.first(run.body_bytes);
}

// A piece is forgotten only once it is written, so no flush succeeds without it.
void QuantizingWriter::write_held() {
  const std::scoped_lock writing(writing_held_);
  {
    const std::scoped_lock lock(holding_);
    unwritten_.merge(held_);
    held_bytes_ = 0;
  }
  while (!unwritten_.empty()) {
    const auto [shard, offset] = unwritten_.begin()->first;
    std::vector<std::byte> joined;
    auto end = unwritten_.begin();
    for (; end != unwritten_.end() && end->first == std::pair(shard, offset + std::ssize(joined)); ++end)
      joined.insert(joined.end(), end->second.begin(), end->second.end());
    shards_[shard].file.write(staging(), offset, joined);
    unwritten_.erase(unwritten_.begin(), end);
  }
}

std::vector<QuantizingWriter::Share> QuantizingWriter::shares_of(const Shard& shard) const {
  std::vector<Share> shares;
  for (std::int64_t number = shard.first_unit; number < shard.end_unit; ++number) {
    for (Piece piece : pieces_of(number)) {
      piece.offset -= runs_[number].body_bytes;
      if (piece.offset >= 0) shares.push_back({number, slab_offset(*piece.tensor, piece.slab), piece});
    }
  }
  std::ranges::sort(shares, {}, &Share::offset_in_file);
  return shares;
}

void QuantizingWriter::join_shares(const Shard& shard) {
  const std::vector<Share> shares = shares_of(shard);
  // This holds the file from `done` on, as far as it is read.
  std::vector<std::byte> held;
  std::int64_t done = shard.tail;
  if (done == 0) held.assign(bytes_of(shard.head).begin(), bytes_of(shard.head).end());
  for (std::span<const Share> left = shares; done < shard.file.size();) {
    const std::int64_t bytes = std::min(kTailPartBytes, shard.file.size() - done);
    const auto count =
        std::ranges::lower_bound(left, done + bytes, {}, &Share::offset_in_file) - left.begin();
    if (count > 0) held.resize(left[count - 1].offset_in_file + left[count - 1].piece.bytes - done);
    parallel_for(count, requests_in_flight(staging().root()), [&](std::size_t i) {
      const auto& [unit, offset_in_file, piece] = left[i];
      const MutableBytes slab = MutableBytes(held).subspan(offset_in_file - done, piece.bytes);
      with_second_read([&, file = share_file(unit), piece = piece] {
        file.open()->read(piece.offset, slab);
        if (crc32c(slab) != words_[word_of(*piece.tensor, piece.slab)])
          throw damaged("{} does not hold what was written there", file.shown());
      });
    });
    left = left.subspan(count);
    shard.file.write(staging(), done, Bytes(held).first(bytes));
    held.erase(held.begin(), held.begin() + bytes);
    done += bytes;
  }
}

void QuantizingWriter::finish(Sidecar sidecar) {
  write_held();
  ShardRecords records(std::move(sidecar));
  for (const Shard& shard : shards_) {
    if (leaves_shares()) join_shares(shard);
    if (shard.head_apart) shard.file.write(staging(), 0, bytes_of(shard.head));
    records.add_shard(shard.file, shard.head);
    for (std::size_t i = shard.first_stored; i < shard.end_stored; ++i) {
      std::vector<std::uint32_t> crcs(stored_[i].slabs.size());
      for (std::int64_t slab = 0; slab < std::ssize(crcs); ++slab)
        crcs[slab] = words_[word_of(stored_[i], slab)];
      records.add_tensor(stored_[i].name, stored_[i].slabs, crcs);
    }
  }
  finish_files();
  records.put(staging(), kSidecarFile);
}

std::vector<std::size_t> QuantizingWriter::unmeasured(std::span<const std::int64_t> units) const {
  if (scheme().rule.kind != CodeKind::kNvFloat4) return {};
  std::set<std::size_t> needed;
  for (const std::int64_t number : units) {
    const Run& run = runs_.at(number);
    for (std::int64_t band = run.first_band; band < run.first_band + run.bands; ++band) {
      const std::optional<std::size_t> set = inputs_[input_of(band)].siblings;
      if (set) needed.insert(sibling_sets_.at(*set).begin(), sibling_sets_.at(*set).end());
    }
  }
  std::erase_if(needed, [&](std::size_t tensor) { return largest_.contains(tensor); });
  return {needed.begin(), needed.end()};
}

void QuantizingWriter::set_largest(std::size_t tensor, float magnitude) { largest_[tensor] = magnitude; }

double QuantizingWriter::relative_error(std::size_t tensor) const {
  const Input& input = inputs_[tensor];
  double change = 0;
  double norm = 0;
  for (std::int64_t band = input.first_band; band < input.first_band + input.bands.size(); ++band) {
    change = std::hypot(change, float_of(words_[band * kBandWords + kChangeWord]));
    norm = std::hypot(norm, float_of(words_[band * kBandWords + kNormWord]));
  }
  return norm == 0 ? 0 : change / norm;
}

}  // namespace tensorferry::safetensors
