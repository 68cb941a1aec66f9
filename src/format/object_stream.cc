#include "format/object_stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tensorferry {
namespace {

// Parts of this size cost 32 requests a GiB.
constexpr std::int64_t kFullPartBytes = 32 * kMiB;
// With planes, a part that holds this much tensor data still keeps a GiB within 40 requests.
constexpr std::int64_t kLeanPartPayload = 30 * kMiB;
// Parts shrink to the lean size to keep this many in flight, and below it to keep kFewestInFlight.
constexpr std::int64_t kWantedInFlight = 16;
constexpr std::int64_t kFewestInFlight = 6;
// Cloud Storage composes this many parts in one request.
constexpr std::int64_t kPartsPerObject = 32;

// One buffer more than those in flight is being filled.
std::int64_t buffer_bytes_for(const ObjectStream::Options& options, double ratio) {
  const std::int64_t memory = std::ssize(options.memory);
  const auto lean = static_cast<std::int64_t>(ratio * kLeanPartPayload);
  const std::int64_t bytes =
      std::max(memory / (kWantedInFlight + 1), std::min(lean, memory / (kFewestInFlight + 1)));
  return std::min(memory, std::max(std::min(bytes, kFullPartBytes), options.traits.min_part_bytes));
}

}  // namespace

std::int64_t ObjectStream::least_memory(const Store::Traits& traits, std::int64_t bytes) {
  return std::min(traits.min_part_bytes, bytes);
}

// The last part of each folder is only partly filled.
std::int64_t ObjectStream::most_memory(const Store::Traits& traits, std::int64_t bytes) {
  if (bytes <= traits.min_part_bytes) return bytes;
  const std::int64_t in_flight = traits.concurrency > 1 ? PartUploader::kMostInFlight : 0;
  return std::min(std::max(2 * bytes, 3 * traits.min_part_bytes), (in_flight + 1) * kFullPartBytes);
}

ObjectStream::ObjectStream(Staging& staging, Options options)
    : staging_(staging), options_(std::move(options)) {}

double ObjectStream::ratio() const {
  return payload_done_ > 0 ? static_cast<double>(bytes_done_) / static_cast<double>(payload_done_) : 1;
}

std::int64_t ObjectStream::bytes_to_come() const {
  return static_cast<std::int64_t>(ratio() * static_cast<double>(options_.payload - payload_done_));
}

// Cuts what is left into whole rounds of equal parts. The last round then keeps every connection busy to its
// end, where a few late parts would leave most of the link idle.
std::int64_t ObjectStream::next_part_bytes(std::int64_t in_hand) {
  const std::int64_t most = uploader_->buffer_bytes();
  if (options_.traits.needs_equal_parts) return most;
  const std::int64_t left = in_hand + bytes_to_come();
  const std::int64_t round = std::clamp<std::int64_t>(uploader_->buffers() - 1, 1, kWantedInFlight);
  const std::int64_t in_this_round = round - parts_started_++ % round;
  const std::int64_t beyond = std::max<std::int64_t>(ceil_div(left, most) - in_this_round, 0);
  const std::int64_t parts = in_this_round + round_up(beyond, round);
  // The last part has room to spare, in case the estimate is low.
  const std::int64_t even = parts == 1 ? most : ceil_div(left, parts);
  return std::min(std::max(even, options_.traits.min_part_bytes), most);
}

bool ObjectStream::is_large_enough(const StreamedObject& object, std::int64_t unit_bytes) const {
  const std::int64_t large = options_.traits.large_file_bytes;
  const std::int64_t early = std::max(bytes_finished_, std::ssize(options_.memory));
  const std::int64_t least = options_.starts_small ? std::min(early, large) : large;
  const std::int64_t most = least < large ? least : std::min(kPartsPerObject * part_bytes_, 4 * large);
  return object.size >= least && object.size + unit_bytes > most && bytes_to_come() >= least;
}

void ObjectStream::start_part(Open& open, std::int64_t in_hand) {
  // If other folders are filling every buffer, none would ever come back.
  const auto is_filling = [](const auto& each) { return !each.second.part.empty(); };
  if (std::ranges::count_if(open_, is_filling) == uploader_->buffers())
    send(std::ranges::find_if(open_, is_filling)->second, true);
  part_bytes_ = next_part_bytes(in_hand);
  open.part = uploader_->take_buffer().first(part_bytes_);
}

void ObjectStream::send(Open& open, bool is_last) {
  StreamedObject& object = *open.object;
  const MutableBytes part = std::exchange(open.part, {}).first(std::exchange(open.filled, 0));
  if (is_last) {
    bytes_finished_ += object.size;
    open.object = nullptr;
  }
  uploader_->send({&object, object.size - std::ssize(part), part, is_last});
}

ObjectStream::Placed ObjectStream::append(std::size_t folder, Bytes encoded, std::int64_t payload) {
  const std::scoped_lock lock(mutex_);
  const std::int64_t unit_bytes = std::ssize(encoded);
  bytes_done_ += unit_bytes;
  payload_done_ += payload;
  if (!uploader_) {
    uploader_.emplace(staging_, options_.memory, buffer_bytes_for(options_, ratio()),
                      options_.traits.concurrency);
  }
  Open& open = open_[folder];
  if (open.object == nullptr) open.object = &options_.new_object(folder);
  const Placed placed{open.object, open.object->size};
  // A full part waits for the next byte, so that an object's last part is never empty.
  while (!encoded.empty()) {
    if (!open.part.empty() && open.filled == std::ssize(open.part)) send(open, false);
    if (open.part.empty()) start_part(open, std::ssize(encoded));
    const std::int64_t count = std::min(std::ssize(encoded), std::ssize(open.part) - open.filled);
    std::memcpy(&open.part[open.filled], encoded.data(), count);
    open.filled += count;
    open.object->size += count;
    encoded = encoded.subspan(count);
  }
  if (is_large_enough(*open.object, unit_bytes)) send(open, true);
  return placed;
}

void ObjectStream::finish() {
  for (auto& [folder, open] : open_) {
    if (open.object != nullptr) send(open, true);
  }
  if (uploader_) uploader_->drain();
}

}  // namespace tensorferry
