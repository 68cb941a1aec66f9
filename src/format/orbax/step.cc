#include "format/orbax/step.h"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/limits.h"
#include "format/orbax/tree_metadata.h"
#include "format/verified_file.h"

namespace tensorferry::orbax {
namespace {

using nlohmann::json;

// Every loader takes this name, while the v1 handler's name fails a v0 restore that has no arguments.
constexpr const char* kTreeHandler =
    "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler";
// The item and the handler that MaxText gives Grain's iterator.
constexpr const char* kIteratorItem = "iter";
constexpr const char* kIteratorHandler =
    "orbax.checkpoint.experimental.v1._src.handlers.stateful_checkpointable_handler."
    "StatefulCheckpointableHandler";
constexpr std::int64_t kMaxFileBytes = 64 * kMiB;

std::string iterator_name(std::string_view item, std::size_t process, std::size_t count) {
  return fmt::format("{}/process_{}-of-{}.json", item, process, count);
}

std::string in_step(std::string_view name) { return fmt::format("{}{}", kInStep, name); }

// Returns N for a file named process_I-of-N.json, and 0 for any other.
std::size_t process_count(std::string_view name) {
  const std::size_t of = name.find("-of-");
  if (!name.starts_with("process_") || !name.ends_with(".json") || of == std::string::npos) return 0;
  return parse_index(name.substr(of + 4, name.size() - of - 9)).value_or(0);
}

// Returns the record of the files that an item's sidecar lists in its step, by their names there.
Sidecar record_of_step(const Sidecar& sidecar) {
  Sidecar step;
  for (const auto& [name, file] : sidecar.files) {
    if (name.starts_with(kInStep)) step.files[name.substr(kInStep.size())] = file;
  }
  // An item that was saved on its own says nothing of a step that somebody has put it into.
  step.version = step.files.empty() ? 0 : sidecar.version;
  return step;
}

// Returns whether anything is left of the step that `record` describes. An empty marker in a bucket does not
// count, since users add one to what they copy there.
bool is_there(const Location& step, const Sidecar& record) {
  if ((step / kStepFile).is_file()) return true;
  const std::optional<Entry> marker = (step / kCommitMarker).stat();
  if (marker && (marker->size > 0 || step.store->traits().renames)) return true;
  return std::ranges::any_of(record.files, [&](const auto& file) { return (step / file.first).is_file(); });
}

// Returns the item that holds the iterator, and how many processes stored theirs. There may be none.
std::pair<std::string, std::size_t> find_iterator(const Location& step, const Sidecar& record) {
  std::map<std::string, std::size_t> counts;
  for (const auto& [name, file] : record.files) {
    const std::vector<std::string> parts = split(name, '/');
    if (parts.size() == 2 && process_count(parts[1]) > 0)
      counts.try_emplace(parts[0], process_count(parts[1]));
  }
  if (const auto own = counts.find(kIteratorItem); own != counts.end()) return *own;
  if (!counts.empty()) return *counts.begin();
  // Where the step is the item, its folders are arrays.
  if (record.is_complete() || (step / kTreeFile).is_file()) return {};
  for (const Entry& item : step.list()) {
    if (!item.is_folder || (step / item.name / kTreeFile).is_file()) continue;
    for (const Entry& entry : (step / item.name).list()) {
      if (const std::size_t count = process_count(entry.name); count > 0) return {item.name, count};
    }
  }
  return {};
}

IteratorStates iterators_of(const Location& step, const Sidecar& record,
                            const std::vector<Witness>& witnesses) {
  const auto [item, count] = find_iterator(step, record);
  const auto read =
      [step, witnesses, item = item, count = count,
       record = std::make_shared<const Sidecar>(record)](std::size_t process) -> std::optional<std::string> {
    const std::string name = iterator_name(item, process, count);
    if (record->is_complete() && record->find(name) == nullptr) return std::nullopt;
    try {
      return with_second_read([&] {
        std::optional<std::string> state = record->read(name, step / name, kMaxFileBytes);
        if (!state) throw damaged("{} is missing", (step / name).shown());
        std::ignore = parse_json(*state, (step / name).shown());
        return state;
      });
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::kCancelled) require_unchanged(step, witnesses);
      throw;
    }
  };
  return {count, read};
}

StepContent read_content(const Location& step, const Sidecar& record, const std::vector<Witness>& witnesses) {
  StepContent content{.iterators = iterators_of(step, record, witnesses)};
  const std::optional<std::string> text = record.read(kStepFile, step / kStepFile, kMaxFileBytes);
  if (!text) return content;
  const json fields = parse_json(*text, (step / kStepFile).shown());
  if (const auto custom = fields.find("custom_metadata"); custom != fields.end() && custom->is_object())
    content.metadata = dump_python_json(*custom);
  if (const auto handlers = fields.find("item_handlers"); handlers != fields.end() && handlers->is_object()) {
    for (const auto& [name, handler] : handlers->items()) {
      if (handler.is_string()) content.handlers[name] = handler;
    }
  }
  return content;
}

// Verifies the sidecars of the other items now. Other files may be large, so they are verified when they are
// read.
ModelFiles open_step_files(const Location& step, const Sidecar& record) {
  ModelFiles files;
  for (const auto& [name, file] : record.files) {
    const Location place = step / name;
    // A job has an iterator file for each process, and a process asks only about its own.
    if (process_count(place.name()) > 1 && file.head_size == file.size) {
      files[name] = verified_file(place, file, std::nullopt);
      continue;
    }
    if (place.name() == kSidecarFile) {
      std::ignore = record.read(name, place, file.size);
    } else {
      std::ignore = recorded_file(place, file);
    }
    if (file.head_size == file.size) files[name] = verified_file(place, file);
  }
  return files;
}

}  // namespace

std::string with_layout(const std::string& metadata, std::optional<Layout> layout) {
  json fields = parse_json(metadata, "the metadata");
  if (!fields.is_object()) throw invalid("the metadata is not a JSON object");
  if (layout) fields.emplace("scan_layers", layout == Layout::kScanned);
  return dump_python_json(fields);
}

std::optional<bool> states_scanned(const std::string& metadata) {
  const json scanned = parse_json(metadata, "the metadata").value("scan_layers", json());
  return scanned.is_boolean() ? std::optional(scanned.get<bool>()) : std::nullopt;
}

std::string Placement::iterator_file(std::size_t process) const {
  return step_prefix() + iterator_name(kIteratorItem, process, iterators.count);
}

std::vector<std::string> write_step(const Placement& placement, Staging& staging, Sidecar& sidecar) {
  // What is past a limit must fail the save, and not the restore.
  const auto record_json = [&](const std::string& name, const std::string& text) {
    require_within(kMaxFileBytes, name, text);
    std::ignore = parse_json(text, name);
    sidecar.record(placement.item.empty() ? name : in_step(name), text);
  };
  const auto put_json = [&](const std::string& name, const std::string& text) {
    record_json(name, text);
    staging.put(placement.step_prefix() + name, text);
  };
  const StepContent& content = placement.content;
  std::vector<std::string> items = placement.copied_items;
  json handlers = json::object();
  for (const std::string& item : items) {
    if (content.handlers.contains(item)) handlers[item] = content.handlers.at(item);
  }
  const IteratorFiles& iterators = placement.iterators;
  std::vector<std::size_t> unwritten;
  for (const auto& [process, state] : iterators.states) {
    record_json(iterator_name(kIteratorItem, process, iterators.count), state);
    if (!iterators.written.contains(process)) unwritten.push_back(process);
  }
  parallel_for(unwritten.size(), requests_in_flight(staging.root()), [&](std::size_t i) {
    staging.put(placement.iterator_file(unwritten[i]), iterators.states.at(unwritten[i]));
  });
  if (!iterators.states.empty()) handlers[items.emplace_back(kIteratorItem)] = kIteratorHandler;
  for (const ItemTree& other : placement.other_trees) handlers[items.emplace_back(other.name)] = kTreeHandler;
  (placement.item.empty() ? handlers : handlers[items.emplace_back(placement.item)]) = kTreeHandler;
  const std::int64_t now =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  put_json(kStepFile, dump_python_json({{"item_handlers", handlers},
                                        {"metrics", json::object()},
                                        {"performance_metrics", json::object()},
                                        {"init_timestamp_nsecs", now},
                                        {"commit_timestamp_nsecs", now},
                                        {"custom_metadata", parse_json(content.metadata, "the metadata")}}));
  return items;
}

void read_step(const Sidecar& sidecar, Checkpoint& checkpoint) {
  const Location& item = checkpoint.location;
  const bool is_alone = item.path == checkpoint.step_folder.path;
  Sidecar record = record_of_step(sidecar);
  if (record.files.empty()) {
    if (!is_alone && sidecar.is_complete())
      std::ignore = sidecar.read(kStepFile, item / kStepFile, kMaxFileBytes);
    // Where Orbax has made the step around our item, the sidecar says nothing of the step's files.
    const bool lists_step = is_alone && (!sidecar.is_complete() || sidecar.find(kStepFile) != nullptr);
    checkpoint.step_content =
        read_content(checkpoint.step_folder, lists_step ? sidecar : record, checkpoint.witnesses);
    return;
  }
  // A step that has lost its metadata may not have been recognized as one.
  const Location step = is_alone ? item.resolved().parent() : checkpoint.step_folder;
  if (!is_there(step, record)) {
    checkpoint.notes.emplace_back(
        "this item was copied out of its step, and is read without the step's metadata, iterator and other "
        "items");
    return;
  }
  // People delete an optimizer's item to save space, and still want the weights.
  const Sidecar listed = checkpoint.is_whole_step ? Sidecar() : record;
  for (const auto& [name, file] : listed.files) {
    const Location other = (step / name).parent();
    if (!name.ends_with(kSidecarFile) || other.stat()) continue;
    std::erase_if(record.files, [&](const auto& each) { return each.first.starts_with(other.name() + "/"); });
  }
  checkpoint.step_files = open_step_files(step, record);
  checkpoint.step_content = read_content(step, record, checkpoint.witnesses);
}

std::map<std::size_t, std::string> read_iterators(const Checkpoint& checkpoint) {
  const IteratorStates& iterators = checkpoint.step_content.iterators;
  std::map<std::size_t, std::string> states;
  if (iterators.count == 0) return states;
  std::mutex adding;
  parallel_for(iterators.count, requests_in_flight(checkpoint.step_folder), [&](std::size_t process) {
    std::optional<std::string> state = iterators.read(process);
    const std::scoped_lock lock(adding);
    if (state) states[process] = std::move(*state);
  });
  return states;
}

void require_same_step(const Sidecar& sidecar, const Location& step) {
  if (sidecar.find(in_step(kStepFile)) != nullptr)
    std::ignore = sidecar.read(in_step(kStepFile), step / kStepFile, kMaxFileBytes);
}

}  // namespace tensorferry::orbax
