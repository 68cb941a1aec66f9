#include "ops/convert/journal.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/json.h"
#include "core/parallel.h"
#include "core/text.h"
#include "kernel/checksum.h"
#include "store/staging_method.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kMaxPageBytes = 256 * kMiB;
constexpr std::size_t kSealBytes = 9;

std::string seal_of(std::string_view text, std::uint32_t seed) {
  return fmt::format("{:08x}\n", crc32c(bytes_of(text), seed));
}

}  // namespace

std::optional<std::string> Journal::read_page(const Location& file) const {
  // An attempt that has the journal too removes it when it commits.
  const std::string page = read_if_present(file, kMaxPageBytes).value_or("");
  std::string text = page.substr(std::min(kSealBytes, page.size()));
  if (!page.starts_with(seal_of(text, seed_))) return std::nullopt;
  return text;
}

void Journal::write_page(const std::string& text) {
  write_file(folder_ / std::to_string(next_page_++), bytes_of(seal_of(text, seed_) + text));
}

std::optional<Fingerprint> Journal::read_fingerprint(const Location& folder) try {
  const Location file = folder / "0";
  const std::optional<std::string> text = read_page(file);
  if (!text) return std::nullopt;
  const Fingerprint fingerprint = parse_json(*text, file.shown());
  seed_ = crc32c(bytes_of(*text));
  return fingerprint;
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

void Journal::replay(const Location& folder, const std::function<void(const UnitResult&)>& visit) {
  folder_ = folder;
  const std::vector<Entry> pages = folder_.list();
  parallel_for(pages.size(), requests_in_flight(folder_), [&](std::size_t i) {
    const std::int64_t number = parse_index(pages[i].name).value_or(0);
    if (number == 0 || number > kMaxTensorBytes) return;
    const std::vector<UnitResult> results = decode_results(read_page(folder_ / pages[i].name).value_or("[]"));
    const std::scoped_lock lock(saving_);
    next_page_ = std::max(next_page_, number);
    std::ranges::for_each(results, visit);
  });
  ++next_page_;
  due_ = Clock::now() + pace_.least_wait;
}

void Journal::begin(const Location& folder, const Fingerprint& fingerprint) {
  folder_ = folder;
  const std::string text = dump_json(fingerprint);
  seed_ = 0;
  write_page(text);
  seed_ = crc32c(bytes_of(text));
  due_ = Clock::now() + pace_.least_wait;
}

void Journal::add(std::vector<UnitResult> results) {
  {
    const std::scoped_lock lock(mutex_);
    for (const UnitResult& result : results) pending_bytes_ += result.record.length;
    append(pending_, std::move(results));
    if (pending_bytes_ < pace_.least_bytes || Clock::now() < due_) return;
  }
  if (const std::unique_lock lock(saving_, std::try_to_lock); lock) save_pending();
}

void Journal::save() {
  const std::scoped_lock lock(saving_);
  save_pending();
}

void Journal::save_pending() {
  std::vector<UnitResult> results;
  {
    const std::scoped_lock lock(mutex_);
    results.swap(pending_);
    pending_bytes_ = 0;
    const Clock::time_point now = Clock::now();
    due_ = now + std::clamp<Clock::duration>((now - start_) / 20, pace_.least_wait, pace_.most_wait);
  }
  // If a store makes only a finished file durable, the results of its units stay pending until then.
  const auto waiting = std::partition(results.begin(), results.end(), [&](const UnitResult& each) {
    return writer_.can_flush(each.record.number);
  });
  if (waiting != results.end()) {
    const std::scoped_lock lock(mutex_);
    pending_.insert(pending_.end(), std::make_move_iterator(waiting), std::make_move_iterator(results.end()));
    results.erase(waiting, results.end());
  }
  if (results.empty()) return;
  writer_.flush();
  write_page(encode_results(results));
  if (folder_.store->traits().renames) folder_.store->sync(folder_.path);
}

}  // namespace tensorferry
