// Which units of an unfinished conversion are written. It is a folder of numbered pages, as a bucket cannot
// append: the first has the fingerprint, and the others have results.
//
// A page is written only after the data that it speaks of is durable, and a page that fails its checksum
// counts as absent. So a cut of any kind can make the journal say too little, but never too much.
#pragma once
#include <chrono>
#include <mutex>

#include "ops/convert/conversion.h"
#include "ops/convert/unit_result.h"

namespace tensorferry {

class Journal {
 public:
  // When a page is due: a short conversion writes none, and a long one few.
  struct Pace {
    std::int64_t least_bytes = 4 * kMiB;
    std::chrono::milliseconds least_wait{100};
    std::chrono::milliseconds most_wait{1000};
  };

  Journal(Writer& writer, const Pace& pace) : writer_(writer), pace_(pace) {}

  // Returns the fingerprint of the attempt that left a journal in `folder`, or nothing.
  [[nodiscard]] std::optional<Fingerprint> read_fingerprint(const Location& folder);
  // Goes on with that journal, which is in `folder` now.
  void replay(const Location& folder, const std::function<void(const UnitResult&)>& visit);
  // Starts afresh, in an empty folder.
  void begin(const Location& folder, const Fingerprint& fingerprint);

  // Safe to call from several threads. One of them may write a page.
  void add(std::vector<UnitResult> results);
  // Writes a page of all that was added.
  void save();

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] std::optional<std::string> read_page(const Location& file) const;
  void write_page(const std::string& text);
  void save_pending();

  Location folder_;
  Writer& writer_;
  Pace pace_;
  std::uint32_t seed_ = 0;  // the first page's checksum, which ties the others to it
  const Clock::time_point start_ = Clock::now();

  std::mutex saving_;
  std::int64_t next_page_ = 0;

  std::mutex mutex_;  // guards all below
  std::vector<UnitResult> pending_;
  std::int64_t pending_bytes_ = 0;
  Clock::time_point due_;
};

}  // namespace tensorferry
