// Records which units of an unfinished conversion are written. The journal is a folder of numbered pages,
// because a bucket cannot append: the first page has the fingerprint, and the others have results.
//
// A page is written only after the data that it describes is durable, and a page that fails its checksum
// counts as absent. So after a crash the journal may omit a written unit, but never lists an unwritten one.
#pragma once
#include <chrono>
#include <mutex>

#include "ops/convert/conversion.h"
#include "ops/convert/unit_result.h"

namespace tensorferry {

class Journal {
 public:
  // Says when a page is written, so that a short conversion writes none and a long one writes few.
  struct Pace {
    std::int64_t least_bytes = 4 * kMiB;
    std::chrono::milliseconds least_wait{100};
    std::chrono::milliseconds most_wait{1000};
  };

  Journal(Writer& writer, const Pace& pace) : writer_(writer), pace_(pace) {}

  // Returns the fingerprint of the attempt that left a journal in `folder`, or nullopt.
  [[nodiscard]] std::optional<Fingerprint> read_fingerprint(const Location& folder);
  // Continues that journal, which has moved to `folder`, and calls `visit` with each recorded result.
  void replay(const Location& folder, const std::function<void(const UnitResult&)>& visit);
  // Starts afresh, in an empty folder.
  void begin(const Location& folder, const Fingerprint& fingerprint);

  // May be called from several threads. The call may write a page.
  void add(std::vector<UnitResult> results);
  // Writes all pending results as a page.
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
