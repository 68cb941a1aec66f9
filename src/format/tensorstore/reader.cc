#include "format/tensorstore/reader.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"
#include "core/value.h"
#include "format/limits.h"
#include "format/ocdbt/database.h"
#include "format/zarr/array.h"
#include "view/views.h"

namespace tensorferry::tensorstore {
namespace {

// Levanter writes the first before the arrays, which it lists, and the second after them.
constexpr const char* kArrayList = "manifest.json";
constexpr const char* kStepRecord = "metadata.json";
constexpr std::string_view kStepPrefix = "step-";

constexpr std::int64_t kMaxJsonBytes = 256 * kMiB;
// A search gives up after this many folders without an array, since it may have been given any folder.
constexpr int kMostEmptyFolders = 32;
constexpr int kMostLinks = 100'000;

// Maps the name of each array to the key of its metadata.
using ArrayKeys = std::map<std::string, std::string>;

bool has_entry(const std::vector<Entry>& entries, std::string_view name) {
  return std::ranges::any_of(entries,
                             [&](const Entry& entry) { return !entry.is_folder && entry.name == name; });
}

// An Orbax item that has lost its _METADATA is damaged, and must not open as a tree with other keys.
bool shows_orbax(const std::vector<Entry>& entries) {
  return std::ranges::any_of(entries, [](const Entry& entry) {
    return is_among(entry.name, {orbax::kTreeFile, orbax::kStepFile, orbax::kShardingFile,
                                 orbax::kStringsFile, "array_metadatas", kSidecarFile, kCommitMarker}) ||
           (entry.name == orbax::kAggregateFile && !entry.is_folder) ||
           entry.name.starts_with("ocdbt.process_") ||
           entry.name.find(kUnfinishedSuffix) != std::string::npos;
  });
}

bool lies_in_orbax(const Location& folder) {
  const Location parent = folder.resolved().parent();
  return folder.resolved().path.find(kUnfinishedSuffix) != std::string::npos ||
         (parent / orbax::kStepFile).is_file() || (parent / orbax::kTreeFile).is_file();
}

std::optional<std::int64_t> step_in_name(std::string_view name) {
  return name.starts_with(kStepPrefix) ? parse_index(name.substr(kStepPrefix.size())) : std::nullopt;
}

Value read_json(const Location& file) {
  return naming(file.shown(), [&] { return parse_json(file.read(kMaxJsonBytes)); });
}

// Other tools have files of these names too.
std::optional<std::int64_t> recorded_step(const Location& folder) {
  if (!(folder / kStepRecord).is_file()) return std::nullopt;
  const Value record = unless_damaged([&] { return read_json(folder / kStepRecord); });
  return record["timestamp"].is_null() ? std::nullopt : record["step"].integer();
}

void note_array(std::string_view key, ArrayKeys& arrays) {
  const std::size_t slash = key.rfind('/');
  const std::string_view last = slash == std::string_view::npos ? key : key.substr(slash + 1);
  if (last != zarr::metadata_name(2) && last != zarr::metadata_name(3)) return;
  if (std::ssize(arrays) >= kMaxLeaves) throw invalid("it has more than the limit of {} arrays", kMaxLeaves);
  arrays.emplace(key.substr(0, slash == std::string_view::npos ? 0 : slash), key);
}

bool is_group(const std::string& metadata) {
  return probe([&] { return parse_json(metadata); })["node_type"] == Value("group");
}

// Finds the arrays in plain folders. It finds none if a folder further in is a checkpoint of its own.
class ArraySearch {
 public:
  ArraySearch(Location root, bool is_sure) : root_(std::move(root)), is_sure_(is_sure) {}

  ArrayKeys run() && {
    if (!visit("", 0)) return {};
    if (!arrays_.empty() && !bare_chunks_.empty()) {
      throw advise(damaged("{} has chunks in {}, but no {} or {}", root_.shown(), listed(bare_chunks_, 3),
                           zarr::metadata_name(2), zarr::metadata_name(3)),
                   "a copy has skipped hidden files, or did not finish.");
    }
    return std::move(arrays_);
  }

 private:
  bool visit(const std::string& name, std::size_t depth) {
    if (depth > kMaxPathKeys || (!is_sure_ && arrays_.empty() && ++visited_ > kMostEmptyFolders))
      return false;
    const Location folder = name.empty() ? root_ : root_ / name;
    const std::vector<Entry> entries = folder.list();
    const bool is_checkpoint = has_entry(entries, kStepRecord) || has_entry(entries, ocdbt::kManifestFile);
    if (shows_orbax(entries) || (is_checkpoint && depth > 0)) return false;
    for (const char* file : {zarr::metadata_name(2), zarr::metadata_name(3)}) {
      if (!has_entry(entries, file) || is_group((folder / file).read(kMiB))) continue;
      note_array(zarr::key_of(name, file), arrays_);
      return true;
    }
    if (std::ranges::any_of(entries, is_chunk)) bare_chunks_.push_back(name.empty() ? "." : name);
    return std::ranges::all_of(entries, [&](const Entry& entry) {
      if (!entry.is_folder) return true;
      const std::string inner = zarr::key_of(name, entry.name);
      return entry.is_link ? follow(inner, depth + 1) : visit(inner, depth + 1);
    });
  }

  // Two links may lead to one array, as for tied weights. A cycle is followed only once.
  bool follow(const std::string& link, std::size_t depth) {
    if (++links_ > kMostLinks)
      throw invalid("{} has more than the limit of {} links", root_.shown(), kMostLinks);
    const std::string target = (root_ / link).resolved().path;
    if (!followed_.insert(target).second) return true;
    const bool goes_on = visit(link, depth);
    followed_.erase(target);
    return goes_on;
  }

  static bool is_chunk(const Entry& file) {
    return !file.is_folder &&
           (file.name == "c" || file.name.find_first_not_of("0123456789.") == std::string::npos);
  }

  Location root_;
  bool is_sure_;
  ArrayKeys arrays_;
  std::vector<std::string> bare_chunks_;  // folders
  std::set<std::string> followed_;        // the targets of the links that lead to the current folder
  int links_ = 0;
  int visited_ = 0;
};

// `database` is null for arrays in plain folders.
Tree open_arrays(const Location& folder, const ArrayKeys& arrays,
                 const std::shared_ptr<const KeyValues>& database) {
  const std::vector<std::pair<std::string, std::string>> keys(arrays.begin(), arrays.end());
  Tree tree(keys.size());
  parallel_for(keys.size(), requests_in_flight(folder), [&](std::size_t i) {
    const std::string& name = keys[i].first;
    const std::string& key = keys[i].second;
    naming(printable(key), [&] {
      const auto values = database ? database : std::make_shared<FolderValues>(folder, name);
      const std::optional<Extent> metadata = values->find(key);
      if (!metadata) throw removed_while_read((folder / key).path);
      const std::string text = metadata->read(kMiB);
      if (database && is_group(text)) return;
      // TensorStore does not store a chunk that has only the fill value.
      tree[i] = {parse_path(name.empty() ? folder.resolved().name() : name),
                 stored(zarr::open_array(values, name, zarr::decode_metadata(text), false))};
      if (tree[i].path.size() > kMaxPathKeys) throw invalid("its path has more than {} keys", kMaxPathKeys);
    });
  });
  std::erase_if(tree, [](const Leaf& leaf) { return !leaf.tensor; });
  return tree;
}

void require_listed(const Location& folder, const Value& list, const ArrayKeys& arrays) {
  std::vector<std::string> lost;
  for (const Value& array : list["arrays"].list()) {
    if (!arrays.contains(array["path"].plain())) lost.push_back(array["path"].plain());
  }
  if (lost.empty()) return;
  throw advise(damaged("{} lacks {}, which its {} lists", folder.shown(), listed(lost, 3), kArrayList),
               "a copy or download did not finish.");
}

std::optional<Checkpoint> open_folder_of_arrays(const Location& given, const Selection& selection,
                                                std::optional<std::int64_t> step) {
  const bool has_database = (given / ocdbt::kManifestFile).is_file();
  const Location folder = given.snapshot(has_database || step);
  const Value list =
      (folder / kArrayList).is_file() && (has_database || step) ? read_json(folder / kArrayList) : Value();
  ArrayKeys arrays;
  std::shared_ptr<const KeyValues> database;
  if (has_database) {
    database = ocdbt::open_database(folder, 4 * kMiB, {.version = 0},
                                    [&](std::string_view key) { note_array(key, arrays); });
  } else {
    arrays = ArraySearch(folder, step.has_value()).run();
  }
  const bool is_levanters = !list["array_driver"].is_null();
  if (arrays.empty() && !is_levanters) return std::nullopt;
  if (!step && (is_levanters || step_in_name(folder.resolved().name()))) {
    throw advise(invalid("{} is unfinished: it has no {} that records its step", folder.shown(), kStepRecord),
                 "a save was interrupted, or is still running.");
  }
  if (is_levanters) require_listed(folder, list, arrays);
  if (!selection.item.empty())
    throw invalid("{} is a folder of TensorStore arrays, which has no items to choose from", folder.shown());
  if (selection.step && selection.step != step)
    throw invalid("{} is not step {}", folder.shown(), *selection.step);
  Checkpoint checkpoint{.format = Checkpoint::Format::kOrbax, .location = folder, .step = step};
  checkpoint.tree = open_arrays(folder, arrays, database);
  checkpoint.step_folder = folder;
  checkpoint.has_bare_arrays = true;
  return checkpoint;
}

std::map<std::int64_t, std::string, std::greater<>> steps_among(const std::vector<Entry>& entries) {
  std::map<std::int64_t, std::string, std::greater<>> steps;
  for (const Entry& entry : entries) {
    if (const auto number = entry.is_folder ? step_in_name(entry.name) : std::nullopt)
      steps[*number] = entry.name;
  }
  return steps;
}

std::optional<Checkpoint> open_step_of(const Location& run, const std::vector<Entry>& entries,
                                       const Selection& selection) {
  std::vector<std::string> names;
  std::vector<std::string> unfinished;
  for (const auto& [number, name] : steps_among(entries)) {
    names.push_back(name);
    if (selection.step && selection.step != number) continue;
    const std::optional<std::int64_t> step = recorded_step(run / name);
    if (!step && !selection.step) {
      unfinished.push_back(name);
      continue;
    }
    std::optional<Checkpoint> checkpoint = open_folder_of_arrays(run / name, {.item = selection.item}, step);
    if (!checkpoint) throw damaged("{} holds no arrays", (run / name).shown());
    if (!unfinished.empty()) checkpoint->notes.push_back("passed over as unfinished: " + listed(unfinished));
    return checkpoint;
  }
  throw invalid("{} has no such step, only: {}", run.shown(), listed(names, 20));
}

}  // namespace

bool is_run(const Location& folder, const std::vector<Entry>& entries) {
  return std::ranges::any_of(steps_among(entries), [&](const auto& step) {
    return recorded_step(folder / step.second) && !shows_orbax((folder / step.second).list());
  });
}

std::optional<Checkpoint> open_marked(const Location& folder, const std::vector<Entry>& entries,
                                      const Selection& selection) {
  if (shows_orbax(entries)) return std::nullopt;
  const auto step = has_entry(entries, kStepRecord) ? recorded_step(folder) : std::nullopt;
  if (step || (has_entry(entries, ocdbt::kManifestFile) && !lies_in_orbax(folder)))
    return open_folder_of_arrays(folder, selection, step);
  return is_run(folder, entries) ? open_step_of(folder, entries, selection) : std::nullopt;
}

std::optional<Checkpoint> open_unmarked(const Location& folder, const Selection& selection) {
  const bool is_unfinished_run = !steps_among(folder.list()).empty();
  if (is_unfinished_run || lies_in_orbax(folder)) return std::nullopt;
  return open_folder_of_arrays(folder, selection, std::nullopt);
}

}  // namespace tensorferry::tensorstore
