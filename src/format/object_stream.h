// Joins many small units into a few large objects of a bucket.
//
// Units are copied one after the other into the parts of an upload, so their sizes need not be known
// beforehand, and a unit may straddle two parts. A PartUploader sends the parts that are full.
#pragma once
#include <map>

#include "format/part_uploader.h"

namespace tensorferry {

// A stream serves one run of the engine. Several threads may call append(), and take turns.
class ObjectStream {
 public:
  struct Options {
    Store::Traits traits;
    MutableBytes memory;       // holds the parts that are being filled or sent
    std::int64_t payload = 0;  // the bytes of tensor data in all the units to come
    // Makes the first objects as small as the memory, since an interruption loses every unfinished object.
    bool starts_small = false;
    // Starts the next object for a folder.
    std::function<StreamedObject&(std::size_t folder)> new_object;
  };

  struct Placed {
    StreamedObject* object;
    std::int64_t offset;
  };

  // Returns the memory that a stream needs at least, and the most that it can use for this much data.
  [[nodiscard]] static std::int64_t least_memory(const Store::Traits& traits, std::int64_t bytes);
  [[nodiscard]] static std::int64_t most_memory(const Store::Traits& traits, std::int64_t bytes);

  ObjectStream(Staging& staging, Options options);

  // Adds a unit with `payload` bytes of tensor data to an object in `folder`. It waits while the memory is
  // full, and throws Error if an upload has failed.
  Placed append(std::size_t folder, Bytes encoded, std::int64_t payload);
  // Finishes every object.
  void finish();

 private:
  // An object that is still growing.
  struct Open {
    StreamedObject* object = nullptr;
    MutableBytes part;  // empty while no part is being filled
    std::int64_t filled = 0;
  };

  [[nodiscard]] double ratio() const;
  [[nodiscard]] std::int64_t bytes_to_come() const;
  [[nodiscard]] std::int64_t next_part_bytes(std::int64_t in_hand);
  [[nodiscard]] bool is_large_enough(const StreamedObject& object, std::int64_t unit_bytes) const;
  void start_part(Open& open, std::int64_t in_hand);
  void send(Open& open, bool is_last);

  Staging& staging_;
  const Options options_;
  std::mutex mutex_;  // guards all below
  std::int64_t payload_done_ = 0;
  std::int64_t bytes_done_ = 0;
  std::int64_t bytes_finished_ = 0;  // in the objects that have ended
  std::int64_t part_bytes_ = 0;      // the size of the latest part
  std::int64_t parts_started_ = 0;
  std::map<std::size_t, Open> open_;
  std::optional<PartUploader> uploader_;  // made once the first unit has shown how well the data compresses
};

}  // namespace tensorferry
