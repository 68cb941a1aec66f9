#include "format/writer.h"

#include <algorithm>
#include <random>

#include "core/error.h"
#include "core/parallel.h"

namespace tensorferry {
namespace {

// A store spreads its load by ranges of keys, so the names are random. Nor do two attempts at one save, or
// two of its guests, then write the same object.
std::uint64_t random_object_number() {
  std::random_device random;
  return std::uniform_int_distribution<std::uint64_t>(10'000'000'000'000, 99'999'999'999'999)(random);
}

}  // namespace

void Writer::add_tensor(const Leaf& leaf) {
  tensors_.push_back(leaf.tensor);
  names_.push_back(join(leaf.path));
}

void Writer::add_unit(PartedFile* file, std::int64_t bytes) {
  places_.push_back({file, file != nullptr ? file->expect(bytes) : 0});
}

void Writer::begin(Staging& staging) {
  staging_ = &staging;
  std::vector<Entry> planned = name_files();
  for (const PartedFile& file : files_) planned.push_back({file.name(), false, file.size()});
  staging.announce(planned);
}

// Only one process can append to a file, so the units that are left get files of their own.
void Writer::stop_appending() {
  for (Place& place : places_) {
    if (place.file != nullptr && place.file->appends() && place.length < 0) place.file = nullptr;
  }
}

void Writer::begin_as_guest(Staging& staging) {
  begin(staging);
  is_guest_ = true;
  for (PartedFile& file : files_) file.join_as_guest();
  stop_appending();
}

void Writer::open_to_guests() {
  if (!staging_->flushes_parts() && std::ranges::any_of(files_, std::not_fn(&PartedFile::appends))) {
    throw advise(invalid("several machines cannot write one file in {}", staging_->root().shown()),
                 "it is a bucket that is mounted.",
                 "give the bucket's own URL, gs://BUCKET/PATH or s3://BUCKET/PATH");
  }
  parallel_for(files_.size(), traits_.concurrency,
               [&](std::size_t i) { files_[i].open_to_guests(*staging_); });
  staging_->sync();
}

Sink::MemoryNeed Writer::own_memory(std::int64_t bytes) const {
  if (!streams_) return {};
  return {ObjectStream::least_memory(traits_, bytes), ObjectStream::most_memory(traits_, bytes)};
}

StreamedObject& Writer::object_in(std::size_t folder, std::uint64_t number) {
  StreamedObject& object = objects_[{folder, number}];
  if (object.name.empty()) object.name = object_name(folder, number);
  object.number = number;
  return object;
}

void Writer::with_memory(MutableBytes memory, std::int64_t payload, const std::function<void()>& run_units) {
  if (!streams_) return run_units();
  const auto new_object = [this](std::size_t folder) -> StreamedObject& {
    return object_in(folder, random_object_number());
  };
  ObjectStream stream(*staging_, {traits_, memory, payload, starts_small_, new_object});
  const std::unique_ptr<Writer, decltype([](Writer* writer) { writer->stream_ = nullptr; })> unsetter(this);
  stream_ = &stream;
  run_units();
  stream.finish();
}

void Writer::write(std::int64_t number, Bytes encoded) {
  if (is_written(number)) return;
  encoded = write_apart(number, encoded);
  Place& place = places_[number];
  if (streams_) {
    const auto [object, offset] =
        stream_->append(folder_of(number), encoded, payload_of(*this, unit(number)));
    place.object = object;
    place.offset = offset;
  } else if (place.file != nullptr) {
    place.offset = place.file->write(*staging_, place.offset, encoded);
  } else {
    write_own_file(own_file(number), encoded);
  }
  place.length = std::ssize(encoded);
}

// A guest that was given up for dead may still be running, and must not empty the file that its successor
// wrote.
void Writer::write_own_file(const std::string& name, Bytes encoded) {
  if (!is_guest_ || !traits_.renames) return staging_->put(name, encoded);
  const std::unique_ptr<OutputFile> file = staging_->join(name, std::ssize(encoded));
  file->write(0, encoded);
  file->finish();
}

void Writer::flush() {
  write_held();
  for (PartedFile& file : files_) {
    if (staging_->flushes_parts()) file.flush();
  }
  staging_->sync();
}

bool Writer::can_flush(std::int64_t number) const {
  if (const StreamedObject* object = places_[number].object) return object->is_finished;
  return staging_->flushes_parts() || places_[number].file == nullptr || places_[number].file->is_finished();
}

void Writer::close() {
  for (PartedFile& file : files_) file.close();
}

void Writer::finish_files() {
  parallel_for(files_.size(), traits_.concurrency, [&](std::size_t i) { files_[i].finish(*staging_); });
}

UnitRecord Writer::record(std::int64_t number) {
  const Place& place = places_[number];
  const std::span<const std::uint32_t> noted = words(number);
  return {number,
          place.file == nullptr && place.object == nullptr,
          place.offset,
          place.length,
          {noted.begin(), noted.end()},
          place.object != nullptr ? place.object->number : 0};
}

bool Writer::restore(const UnitRecord& record) {
  const auto is_possible = [&](const Place& place) {
    const bool is_fixed = place.file != nullptr && !place.file->appends();
    if (record.object != 0) return streams_ && !record.has_own_file;
    if (record.has_own_file) return !is_fixed && record.offset == 0;
    return place.file != nullptr && (!is_fixed || record.offset == place.offset);
  };
  if (record.number < 0 || record.number >= unit_count() || !is_possible(places_[record.number]) ||
      record.words.size() != words(record.number).size() || std::min(record.offset, record.length) < 0 ||
      std::max(record.offset, record.length) > kMaxTensorBytes) {
    throw damaged("a record of unit {} does not fit this output", record.number);
  }
  if (is_written(record.number)) return false;
  Place& place = places_[record.number];
  place = {record.has_own_file ? nullptr : place.file, record.offset, record.length};
  if (place.file != nullptr) place.file->restore(record.offset + record.length);
  if (record.object != 0) {
    place.object = &object_in(folder_of(record.number), record.object);
    place.object->size = std::max(place.object->size, record.offset + record.length);
    place.object->is_finished = true;
  }
  std::ranges::copy(record.words, words(record.number).begin());
  staging_->adopt(file_of(record.number));
  return true;
}

// The earlier attempt may be only slow, and still be appending.
void Writer::resume() {
  stop_appending();
  const Location root = staging_->root().snapshot(true);
  parallel_for(places_.size(), requests_in_flight(root), [&](std::size_t number) {
    const Place& place = places_[number];
    // A bucket does not show the parts of an unfinished file, and checks them when it is finished.
    if (!is_written(number) || (place.file != nullptr && !traits_.renames)) return;
    const Location file{root.store, staging_->place_of(file_of(number)).path};
    FileRef(file, file.stat()).require(place.offset, place.length);
  });
  // The journal may lack an object's last units.
  for (auto& [key, object] : objects_)
    object.size = root.store->stat(staging_->place_of(object.name).path).value_or(Entry()).size;
}

std::string Writer::file_of(std::int64_t number) const {
  if (places_[number].object != nullptr) return places_[number].object->name;
  return places_[number].file != nullptr ? places_[number].file->name() : own_file(number);
}

}  // namespace tensorferry
