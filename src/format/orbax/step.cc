#include "format/orbax/step.h"

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/text.h"
#include "format/limits.h"
#include "format/orbax/tree_metadata.h"

namespace tensorferry::orbax {
namespace {

using nlohmann::json;

// Every loader takes this name, while that of the v1 handler fails a v0 restore that has no arguments.
constexpr const char* kTreeHandler =
    "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler";
// The item and the handler that MaxText gives Grain's iterator.
constexpr const char* kIteratorItem = "iter";
constexpr const char* kIteratorHandler =
    "orbax.checkpoint.experimental.v1._src.handlers.stateful_checkpointable_handler."
    "StatefulCheckpointableHandler";
constexpr std::int64_t kMaxFileBytes = 64 * kMiB;

std::string iterator_file(std::string_view item, std::size_t process, std::size_t count) {
  return fmt::format("{}/process_{}-of-{}.json", item, process, count);
}

// How many processes stored an iterator in `item`.
std::size_t iterator_count(const Location& item) {
  for (const Entry& entry : item.list()) {
    const std::size_t of = entry.name.find("-of-");
    if (!entry.name.starts_with("process_") || !entry.name.ends_with(".json") || of == std::string::npos)
      continue;
    return parse_index(entry.name.substr(of + 4, entry.name.size() - of - 9)).value_or(0);
  }
  return 0;
}

std::vector<std::string> read_iterators(const Location& folder, const Sidecar& sidecar) {
  // Where the step is the item, its folders are arrays.
  if ((folder / kTreeFile).is_file()) return {};
  std::string item = kIteratorItem;
  const std::string own = fmt::format("../{}/", item);
  std::size_t count =
      std::ranges::count_if(sidecar.files, [&](const auto& file) { return file.first.starts_with(own); });
  // An item that was copied out of its step has left the iterator behind.
  if (count == 0 || !(folder / kStepFile).is_file()) {
    count = 0;
    for (const Entry& entry : folder.list()) {
      if (count > 0 || !entry.is_folder || (folder / entry.name / kTreeFile).is_file()) continue;
      item = entry.name;
      count = iterator_count(folder / item);
    }
  }
  std::vector<std::string> states;
  for (std::size_t process = 0; process < count; ++process) {
    const std::string name = iterator_file(item, process, count);
    const Location file = folder / name;
    const std::string& state = states.emplace_back(file.read(kMaxFileBytes));
    sidecar.verify("../" + name, file, std::ssize(state), state);
    std::ignore = parse_json(state, file.shown());
  }
  return states;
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

void write_step(const StepContent& content, const std::string& item, Staging& staging,
                const std::string& prefix, Sidecar& sidecar) {
  // What is past a limit must fail the save, and not the restore.
  const auto put_json = [&](const std::string& name, const std::string& text) {
    require_within(kMaxFileBytes, name, text);
    std::ignore = parse_json(text, name);
    staging.put(prefix + name, text);
  };
  json handlers = item.empty() ? json(kTreeHandler) : json{{item, kTreeHandler}};
  const std::vector<std::string>& states = content.iterator_states;
  for (std::size_t process = 0; process < states.size(); ++process) {
    const std::string name = iterator_file(kIteratorItem, process, states.size());
    put_json(name, states[process]);
    sidecar.record("../" + name, states[process]);
  }
  if (!states.empty()) {
    handlers[kIteratorItem] = kIteratorHandler;
    staging.put(fmt::format("{}{}/{}", prefix, kIteratorItem, kCommitMarker), "");
  }
  const std::int64_t now =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  put_json(kStepFile, dump_python_json({{"item_handlers", handlers},
                                        {"metrics", json::object()},
                                        {"performance_metrics", json::object()},
                                        {"init_timestamp_nsecs", now},
                                        {"commit_timestamp_nsecs", now},
                                        {"custom_metadata", parse_json(content.metadata, "the metadata")}}));
}

StepContent read_step(const Location& folder, const Sidecar& sidecar) {
  StepContent content{.iterator_states = read_iterators(folder, sidecar)};
  if (const Location file = folder / kStepFile; file.is_file()) {
    const json fields = parse_json(file.read(kMaxFileBytes), file.shown());
    if (const auto custom = fields.find("custom_metadata"); custom != fields.end() && custom->is_object())
      content.metadata = dump_python_json(*custom);
  }
  return content;
}

}  // namespace tensorferry::orbax
