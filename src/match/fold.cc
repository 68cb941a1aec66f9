#include "match/fold.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "core/lists.h"
#include "core/text.h"

namespace tensorferry {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::size_t kMostRuns = 4;
constexpr std::size_t kShortestSeries = 4;

// Names are folded from their last number to their first: `tail` is done, and `head` is still to do.
struct Partial {
  std::string_view head;
  std::string tail;
  std::size_t first;
  std::size_t count;
};

struct Member {
  std::int64_t value;
  std::string_view digits;
  std::size_t first;
  std::size_t count;
};

// Names that differ only in the number between `head` and `tail`.
struct Series {
  std::string_view head;
  std::string tail;
  std::vector<Member> members;
};

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Returns whether `series` should fold. A layer or a list index always does, but the numbers in `wi_0` and
// `wi_1` are parts of two names.
bool folds(const Series& series) {
  const std::string_view head = series.head;
  const bool is_index = head.empty() || head.ends_with('.') || head.ends_with('/') ||
                        head.ends_with("layers_") || head.ends_with("layer_");
  return series.members.size() >= (is_index ? 2 : kShortestSeries);
}

// Returns text such as "0..31", "5..59..6" (every sixth), "0..4,6..10" or "0..4,6..10,...,54..58".
std::string ranges_of(const std::vector<Member>& sorted) {
  const auto range = [&](std::size_t from, std::size_t to) {
    return std::string(sorted[from].digits) + (to > from ? ".." + std::string(sorted[to].digits) : "");
  };
  const std::int64_t step = sorted[1].value - sorted[0].value;
  const auto uneven = [&](const Member& a, const Member& b) { return b.value - a.value != step; };
  if (step > 1 && sorted.size() >= kShortestSeries &&
      std::ranges::adjacent_find(sorted, uneven) == sorted.end()) {
    return range(0, sorted.size() - 1) + ".." + std::to_string(step);
  }
  std::string text;
  std::size_t runs = 0;
  std::size_t from = 0;
  for (std::size_t next = 1; next < sorted.size(); ++next) {
    if (sorted[next].value - sorted[next - 1].value == 1) continue;
    if (++runs < kMostRuns) text += range(from, next - 1) + ",";
    if (runs == kMostRuns) text += "...,";
    from = next;
  }
  return text + range(from, sorted.size() - 1);
}

// Folds the last number of each name in `open`. Names with no number left move to `done`.
std::vector<Partial> fold_last_number(const std::vector<Partial>& open, std::span<const std::string> kinds,
                                      std::vector<Fold>& done) {
  std::vector<Series> all;
  std::unordered_map<std::string, std::size_t> index;
  std::string key;
  for (const Partial& name : open) {
    std::size_t end = name.head.size();
    while (end > 0 && !is_digit(name.head[end - 1])) --end;
    if (end == 0) {
      done.push_back({std::string(name.head) + name.tail, name.first, name.count});
      continue;
    }
    const std::size_t start = name.head.find_last_not_of(kDigits, end - 1) + 1;
    const std::string_view head = name.head.substr(0, start);
    const std::string_view digits = name.head.substr(start, end - start);
    const std::string_view between = name.head.substr(end);
    key.assign(head).append(1, '\0').append(between).append(name.tail).append(1, '\0').append(
        kinds[name.first]);
    const auto [entry, is_new] = index.try_emplace(key, all.size());
    if (is_new) all.push_back({head, std::string(between) + name.tail, {}});
    all[entry->second].members.push_back({parse_index(digits).value_or(0), digits, name.first, name.count});
  }

  std::vector<Partial> next;
  for (Series& series : all) {
    if (!folds(series)) {
      for (const Member& member : series.members)
        next.push_back({series.head, std::string(member.digits) + series.tail, member.first, member.count});
      continue;
    }
    std::ranges::sort(series.members, {}, &Member::value);
    Partial folded{series.head, "{" + ranges_of(series.members) + "}" + series.tail, kinds.size(), 0};
    for (const Member& member : series.members) {
      folded.first = std::min(folded.first, member.first);
      folded.count += member.count;
    }
    next.push_back(std::move(folded));
  }
  return next;
}

}  // namespace

std::vector<Fold> fold_names(std::span<const std::string> names, std::span<const std::string> kinds) {
  // Each pass copies the names, so a name made of thousands of numbers must not get thousands of passes.
  constexpr int kMostNumbers = 16;
  std::size_t index = 0;
  auto open = mapped(names, [&](const std::string& name) { return Partial{name, "", index++, 1}; });
  std::vector<Fold> done;
  for (int pass = 0; pass < kMostNumbers; ++pass) open = fold_last_number(open, kinds, done);
  for (const Partial& name : open)
    done.push_back({std::string(name.head) + name.tail, name.first, name.count});
  std::ranges::sort(done, {}, &Fold::first);
  return done;
}

}  // namespace tensorferry
