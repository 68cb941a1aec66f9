// The base of every format's sink. Each unit leaves a record, and the metadata is built from the records, so
// it does not matter which process wrote a unit, or when.
#pragma once
#include <deque>

#include "core/sink.h"
#include "format/object_stream.h"
#include "format/parted_file.h"
#include "format/sidecar.h"

namespace tensorferry {

struct UnitRecord {
  std::int64_t number = 0;
  bool has_own_file = false;
  std::int64_t offset = 0;
  std::int64_t length = 0;
  std::vector<std::uint32_t> words;  // each segment's checksum; in Orbax, after its encoded length
  std::uint64_t object = 0;  // the number of the bucket's object that the unit was streamed into, if it was
};

// A writer is constructed, and can be planned for, before anything is touched. Its constructor refuses a tree
// that the format cannot hold.
class Writer : public Sink {
 public:
  [[nodiscard]] const std::vector<Tensor>& tensors() const final { return tensors_; }
  // Returns the name of each of tensors().
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] std::int64_t unit_count() const final { return std::ssize(places_); }
  [[nodiscard]] int writers() const final { return streams_ ? 1 : traits_.concurrency; }
  [[nodiscard]] MemoryNeed own_memory(std::int64_t bytes) const final;
  void with_memory(MutableBytes memory, std::int64_t payload, const std::function<void()>& run_units) final;
  [[nodiscard]] bool is_remote() const final { return traits_.is_remote && !streams_; }

  // Call before the first unit is written.
  void begin(Staging& staging);
  // Call instead of begin() to write some units into the files that another process has opened to guests.
  void begin_as_guest(Staging& staging);
  void open_to_guests();
  // Makes units durable sooner, at the price of a few more objects, since a journal is to record them.
  void expect_interruptions() { starts_small_ = true; }

  void write(std::int64_t number, Bytes encoded) final;
  [[nodiscard]] bool is_written(std::int64_t number) const { return places_[number].length >= 0; }
  // Makes the units whose write() has returned durable, as far as the store allows. Other threads may be
  // writing.
  void flush();
  // Returns whether flush() can make a written unit durable.
  [[nodiscard]] bool can_flush(std::int64_t number) const;
  // Closes a guest's files until it writes again.
  void close();

  [[nodiscard]] UnitRecord record(std::int64_t number);
  // Counts a unit that another process has written and flushed. Returns false if it was counted before.
  // Throws Error if the record does not fit the unit. It asks the store nothing.
  bool restore(const UnitRecord& record);
  // Call after the last restore() of an earlier attempt's units. Throws Error if a file is gone or too short.
  void resume();

  // Writes the metadata from the units' records. Call it after the last unit, and then commit.
  virtual void finish(Sidecar sidecar) = 0;

 protected:
  // Units smaller than this are packed together, up to about kPackBytes.
  static constexpr std::int64_t kSmallBytes = 64 * kKiB;
  static constexpr std::int64_t kPackBytes = kMiB;

  struct Place {
    PartedFile* file = nullptr;  // null if the unit has a file of its own, or is streamed
    std::int64_t offset = 0;
    std::int64_t length = -1;  // -1 until the unit is written
    StreamedObject* object = nullptr;
  };

  explicit Writer(const Store::Traits& traits) : traits_(traits) {}

  // Gives the files the names that depend on the save's id. Returns what to announce besides the PartedFiles.
  virtual std::vector<Entry> name_files() { return {}; }
  // Returns the lengths and checksums that encode() has noted for a unit.
  [[nodiscard]] virtual std::span<std::uint32_t> words(std::int64_t number) = 0;
  // Writes what of an encoded unit goes elsewhere than to its place, and returns the rest.
  virtual Bytes write_apart(std::int64_t /*number*/, Bytes encoded) { return encoded; }
  // Writes what write_apart() has held back. flush() calls it first.
  virtual void write_held() {}
  // Returns the name of a unit's own file. It is called only for a unit that has no PartedFile, or one that
  // appends.
  [[nodiscard]] virtual std::string own_file(std::int64_t /*number*/) const { return {}; }
  // These are called only after stream_units(). Units share an object only if they have the same folder.
  [[nodiscard]] virtual std::size_t folder_of(std::int64_t /*number*/) const { return 0; }
  [[nodiscard]] virtual std::string object_name(std::size_t /*folder*/, std::uint64_t /*object*/) const {
    return {};
  }

  // Makes the units, which then have no PartedFile, go into the large objects of an ObjectStream.
  void stream_units() { streams_ = true; }
  [[nodiscard]] bool streams() const { return streams_; }
  void add_tensor(const Leaf& leaf);
  PartedFile& add_file(std::string name) { return files_.emplace_back(std::move(name)); }
  // `bytes` is 0 if the size is not known.
  void add_unit(PartedFile* file, std::int64_t bytes);
  void finish_files();

  [[nodiscard]] const Place& place(std::int64_t number) const { return places_[number]; }
  [[nodiscard]] std::deque<PartedFile>& files() { return files_; }
  [[nodiscard]] const std::deque<PartedFile>& files() const { return files_; }
  [[nodiscard]] Staging& staging() const { return *staging_; }
  [[nodiscard]] const Store::Traits& traits() const { return traits_; }

 private:
  [[nodiscard]] std::string file_of(std::int64_t number) const;
  [[nodiscard]] StreamedObject& object_in(std::size_t folder, std::uint64_t number);
  void stop_appending();
  void write_own_file(const std::string& name, Bytes encoded);

  Store::Traits traits_;
  std::vector<Tensor> tensors_;
  std::vector<std::string> names_;
  std::deque<PartedFile> files_;
  std::vector<Place> places_;
  Staging* staging_ = nullptr;
  bool is_guest_ = false;
  bool streams_ = false;
  bool starts_small_ = false;
  std::map<std::pair<std::size_t, std::uint64_t>, StreamedObject> objects_;  // by folder and number
  ObjectStream* stream_ = nullptr;                                           // set while the engine runs
};

}  // namespace tensorferry
