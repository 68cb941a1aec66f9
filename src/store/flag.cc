#include "store/flag.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/lists.h"
#include "core/parallel.h"
#include "core/text.h"
#include "kernel/checksum.h"

namespace tensorferry {
namespace {

constexpr std::array kPhaseNames{"writing", "staging", "clearing", "switching", "done"};
constexpr std::int64_t kMaxFlagBytes = 4 * kKiB;

// Cloud Storage keeps the parts of an upload in such a folder, which Store::drop_uploads() removes.
constexpr std::string_view kPartsFolder = ".orbax-checkpoint-tmp-parts/";

// Returns the pages of a save whose names begin with `prefix`.
std::vector<Location> pages_of(const Destination& destination, const std::string& id,
                               std::string_view prefix) {
  const Location folder = records_folder(destination, id);
  std::vector<Location> pages;
  for (const Entry& entry : list_if_present(folder)) {
    if (entry.name.starts_with(prefix)) pages.push_back(folder / entry.name);
  }
  return pages;
}

std::vector<Entry> files_at(const Destination& destination) {
  const Location& place = destination.place;
  if (destination.kind == Destination::Kind::kFolder) return place.list_files();
  std::vector<Entry> files;
  for (const std::string& path : {place.path, place.path + kSidecarEnding}) {
    if (std::optional<Entry> entry = place.store->stat(path)) files.push_back(std::move(*entry));
  }
  return files;
}

}  // namespace

std::string Flag::text() const {
  const std::string words =
      fmt::format("{} {} {}", kPhaseNames.at(static_cast<std::size_t>(phase)), token, fmt::join(ids, " "));
  return fmt::format("{} {:08x}", words, crc32c(bytes_of(words)));
}

std::optional<Flag> Flag::parse(const std::string& text) {
  const std::vector<std::string> words = split(text, ' ');
  const auto* phase = std::ranges::find(kPhaseNames, words.front());
  if (phase == kPhaseNames.end() || words.size() < 4 ||
      !std::all_of(words.begin() + 1, words.end() - 1, is_token))
    return std::nullopt;
  Flag flag{static_cast<Phase>(phase - kPhaseNames.begin()), words[1], {words.begin() + 2, words.end() - 1}};
  return flag.text() == text ? std::optional(std::move(flag)) : std::nullopt;
}

Location flag_file(const Destination& destination) {
  const Location& place = destination.place;
  if (destination.kind == Destination::Kind::kFolder) return place / kUnfinishedSuffix;
  return {place.store, place.path + std::string(kUnfinishedSuffix)};
}

Location records_folder(const Destination& destination, const std::string& id) {
  return {destination.place.store, fmt::format("{}-{}", flag_file(destination).path, id)};
}

bool has_flag_or_records(const Destination& destination) {
  if (destination.kind == Destination::Kind::kFile) return flag_file(destination).is_file();
  return std::ranges::any_of(list_if_present(destination.place),
                             [](const Entry& entry) { return entry.name.starts_with(kUnfinishedSuffix); });
}

std::optional<std::string> read_flag(const Destination& destination) {
  std::optional<std::string> text = read_if_present(flag_file(destination), kMaxFlagBytes);
  if (text && !Flag::parse(*text)) text = read_if_present(flag_file(destination), kMaxFlagBytes);
  return text;
}

std::optional<std::string> settled_flag(const Destination& destination) {
  for (;;) {
    std::optional<std::string> text = read_flag(destination);
    const std::optional<Flag> flag = Flag::parse(text.value_or(""));
    if (!flag || flag->phase < Flag::Phase::kSwitching) return text;
    finish_commit(destination, *flag);
  }
}

// A loser may flag a folder just after the winner's commit, but it announces nothing before it has looked.
Flagged flag_in(const Location& folder) { return flag_of({folder}); }

Flagged flag_of(const Destination& destination) {
  const std::optional<std::string> text = read_flag(destination);
  if (!text) return Flagged::kNo;
  const std::optional<Flag> flag = Flag::parse(*text);
  if (!flag) return text->empty() ? Flagged::kClaimed : Flagged::kUnreadable;
  if (flag->phase == Flag::Phase::kDone) return Flagged::kClaimed;
  const auto has_announced = [&](const std::string& id) {
    return !pages_of(destination, id, kNamesPage).empty();
  };
  return flag->phase == Flag::Phase::kSwitching || std::ranges::any_of(flag->ids, has_announced)
             ? Flagged::kUnfinished
             : Flagged::kClaimed;
}

Announced::Announced(const Destination& destination, std::span<const std::string> ids) {
  for (const std::string& id : ids) {
    for (const Location& page : pages_of(destination, id, "")) {
      const bool is_staged = page.name().starts_with(kStagedPage);
      if (!is_staged && !page.name().starts_with(kNamesPage)) continue;
      ids_.insert(id);
      for (const auto& [word, files] : read_lists(page).value_or(FileLists())) {
        if (!is_staged) add(files);
        for (const Entry& file : is_staged ? files : std::vector<Entry>())
          staged_paths_.push_back((page.parent() / kStagedFolder / file.name).path);
      }
    }
  }
}

void Announced::add(const std::vector<Entry>& files) {
  for (const Entry& file : files) {
    file.name.ends_with('/') ? void(folders_.insert(file.name)) : void(files_.emplace(file.name, file.size));
    if (!file.tag.empty()) crcs_[file.name].insert(file.tag);
  }
}

bool Announced::covers(const std::string& name, std::int64_t size) const {
  if (is_named_by_id(name) && ids_.contains(id_in(name))) return true;
  for (std::size_t slash = name.find('/'); slash != std::string::npos; slash = name.find('/', slash + 1)) {
    if (folders_.contains(std::string_view(name).substr(0, slash + 1))) return true;
  }
  return files_.contains({name, size}) || folders_.contains(name + "/");
}

bool Announced::has_other_content(const Location& base, const std::string& name) const {
  const auto is_other = [&] {
    const std::optional<std::string> content = read_if_present(base / name, kGiB);
    return content && !crcs_.at(name).contains(std::to_string(crc32c(bytes_of(*content))));
  };
  return crcs_.contains(name) && is_other() && is_other();
}

void Announced::drop_uploads(const Destination& destination) const {
  const Location base = destination.base();
  std::vector<std::string> paths = staged_paths_;
  for (const auto& [name, size] : files_) paths.push_back((base / name).path);
  parallel_for(paths.size(), requests_in_flight(base),
               [&](std::size_t i) { base.store->drop_uploads(paths[i]); });
  if (ids_.empty() || destination.kind != Destination::Kind::kFolder) return;
  base.store->drop_uploads_if(
      base.path, [&](const std::string& name) { return is_named_by_id(name) && ids_.contains(id_in(name)); });
}

// The flag is read after the listing, so that it knows of every attempt whose files are listed.
Stock take_stock(const Destination& destination, const std::optional<std::vector<std::string>>& ids) {
  std::vector<Entry> files = files_at(destination);
  Stock stock;
  if (ids) {
    stock.announced = Announced(destination, *ids);
  } else if (!files.empty()) {
    const std::optional<Flag> flag = Flag::parse(read_flag(destination).value_or(""));
    if (flag && flag->phase < Flag::Phase::kSwitching) stock.announced = Announced(destination, flag->ids);
  }
  for (Entry& file : files) {
    if (file.name == kUnfinishedSuffix) continue;
    if (file.name.starts_with(kUnfinishedSuffix)) {
      stock.records.push_back(std::move(file));
    } else if (file.name.find(kPartsFolder) == std::string::npos) {
      const bool is_leftover = stock.announced.covers(file.name, file.size) &&
                               !stock.announced.has_other_content(destination.base(), file.name);
      (is_leftover ? stock.leftovers : stock.occupants).push_back(std::move(file));
    }
  }
  return stock;
}

void in_commit_order(const Location& base, const std::vector<Entry>& files, const std::string& last,
                     const std::function<void(const Entry&)>& write, std::function<void()> before_vouching) {
  std::map<std::int64_t, std::vector<const Entry*>> rounds;
  for (const Entry& file : files) {
    const std::int64_t depth = std::ranges::count(file.name, '/');
    rounds[is_marker(file.name) ? INT64_MAX - depth : static_cast<std::int64_t>(file.name == last)].push_back(
        &file);
  }
  for (const auto& round : rounds) {
    if (round.first > 0 && before_vouching) std::exchange(before_vouching, {})();
    const std::vector<const Entry*>& together = round.second;
    parallel_for(together.size(), requests_in_flight(base), [&](std::size_t i) { write(*together[i]); });
    if (!base.store->traits().renames) continue;

    sync_folders_of(base, mapped(together, [](const Entry* file) { return *file; }));
  }
}

}  // namespace tensorferry
