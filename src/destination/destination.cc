#include "destination/destination.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "destination/own_files.h"
#include "format/any/open.h"
#include "format/orbax/folders.h"
#include "format/safetensors/reader.h"

namespace tensorferry {
namespace {

// Returns the path from `outer` down to `inner`: empty if they are the same, nullopt if `inner` is outside.
// Both are resolved.
std::optional<std::string> path_within(const Location& inner, const Location& outer) {
  // A URL names its store, and each use of a URL gets its own Store object, so only local stores are
  // compared.
  if (inner.store != outer.store && !inner.store->traits().is_remote) return std::nullopt;
  if (inner.path == outer.path) return "";
  const std::string top = outer.path.ends_with('/') ? outer.path : outer.path + "/";
  return inner.path.starts_with(top) ? std::optional(inner.path.substr(top.size())) : std::nullopt;
}

std::string first_part(const std::string& path) { return path.substr(0, path.find('/')); }

std::set<std::string> link_targets_in(const Location& place) {
  std::set<std::string> targets;
  for (const Entry& file : place.is_folder() ? place.list_files() : std::vector<Entry>()) {
    if (file.is_link) targets.insert((place / file.name).resolved().path);
  }
  return targets;
}

constexpr std::string_view kHolds = "holds the {}, which is never replaced";
constexpr std::string_view kIsInside = "is inside the {}, which would then read differently";

// `why` has a {} for the input's role.
[[noreturn]] void refuse(const Location& place, std::string_view why, const std::string& role) {
  throw advise(invalid("{} {}", place.shown(), fmt::format(fmt::runtime(why), role)), {},
               "give another destination");
}

class Guard {
 public:
  Guard(const Destination& destination, bool writes_orbax, const Input& input)
      : place_(destination.place),
        is_file_(destination.kind == Destination::Kind::kFile),
        writes_orbax_(writes_orbax),
        input_(input),
        read_(input.read.resolved()) {}

  void require_spared() const {
    if (path_within(read_, place_) || path_within(input_.given.resolved(), place_) || holds_linked_file())
      refuse(kHolds);
    // In a bucket nothing is a link, so what is far from the input needs no request.
    const bool is_near =
        path_within(place_, read_.parent().parent()) || path_within(place_, input_.given.resolved());
    if ((read_.store->traits().is_remote && !is_near) || !read_.is_folder()) return;
    orbax::is_item(read_) ? spare_item() : spare_model_folder();
  }

 private:
  [[noreturn]] void refuse(std::string_view why) const { tensorferry::refuse(place_, why, input_.role); }

  // Returns whether a file of the input links to what would be replaced. Files are links in the Hub's cache,
  // for example.
  [[nodiscard]] bool holds_linked_file() const {
    if (read_.store->traits().is_remote || !place_.stat() || !read_.is_folder()) return false;
    const bool is_orbax = orbax::is_item(read_);
    const Location base = is_orbax ? orbax::step_of(read_) : read_;
    // A link may also lead through one that is among the files to be replaced.
    std::optional<std::set<std::string>> relayed;
    const auto is_replaced = [&](const Location& target) {
      if (!relayed) relayed = link_targets_in(place_);
      return path_within(target, place_) || relayed->contains(target.path);
    };
    return std::ranges::any_of(is_orbax ? base.list_files() : base.list(), [&](const Entry& file) {
      // A model folder's link to another folder, such as one to the output, is not read.
      const bool is_read = is_orbax || !file.is_folder || is_read_folder(file.name);
      return file.is_link && is_read && is_replaced((base / file.name).resolved());
    });
  }

  static bool is_read_folder(const std::string& name) {
    return name == kCarriedFolder || name == kTemplateFolder;
  }

  void spare_item() const {
    const Location step = orbax::step_of(read_);
    const std::optional<std::string> in_step = path_within(place_, step);
    if (in_step && (path_within(place_, read_) || changes_step(step, *in_step))) refuse(kIsInside);
    const Location given = input_.given.resolved();
    if (given.path != read_.path && given.path != step.path && given.is_folder()) spare_named_run(given);
    // The step may be a link, and then it is in two runs.
    std::set<std::string> runs;
    for (const Location& named : {step, input_.read, input_.read.parent()}) {
      if (!orbax::step_number(named.name())) continue;
      if (const Location run = named.parent().resolved(); runs.insert(run.path).second) spare_run(run, step);
    }
  }

  // A folder with a safetensors file directly in it is opened as that file.
  [[nodiscard]] bool is_file_at_top(const std::string& inside) const {
    return is_file_ && inside.find('/') == std::string::npos;
  }

  [[nodiscard]] bool changes_step(const Location& step, const std::string& inside) const {
    return writes_orbax_ || orbax::is_item(step) || is_file_at_top(inside) ||
           std::ranges::count(orbax::list_items(step), first_part(inside), &orbax::Item::name) > 0;
  }

  void require_same_run(const std::string& inside) const {
    if (first_part(inside) == "checkpoints" && writes_orbax_)
      refuse("would be taken for the steps of the {}'s run");
    if (is_file_at_top(inside)) refuse("would be read in place of the steps of the {}'s run");
  }

  // Protects `run` if `step` is one of its steps.
  void spare_run(const Location& run, const Location& step) const {
    const std::optional<std::string> in_run = path_within(place_, run);
    if (!in_run && !place_.stat()) return;
    const orbax::Steps steps = orbax::list_steps(run);
    const auto is_the_step = [&](const auto& each) { return each.second.resolved().path == step.path; };
    if (std::ranges::none_of(steps.finished, is_the_step)) return;
    spare_steps(steps, step);
    // Checkpoints that were saved one by one under numbers count as a run only if the user names their
    // folder.
    if (!in_run || orbax::is_item(step)) return;
    require_no_new_step(*in_run, steps);
    require_same_run(*in_run);
  }

  void spare_named_run(const Location& folder) const {
    const Location run = orbax::run_in(folder).resolved();
    const orbax::Steps steps = orbax::list_steps(run);
    spare_steps(steps, orbax::step_of(read_));
    if (const std::optional<std::string> in_run = path_within(place_, run))
      require_no_new_step(*in_run, steps);
    if (const std::optional<std::string> in_folder = path_within(place_, folder))
      require_same_run(*in_folder);
  }

  void spare_steps(const orbax::Steps& steps, const Location& own) const {
    for (const auto* list : {&steps.finished, &steps.unmarked}) {
      for (const auto& [number, place] : *list) {
        const Location step = place.resolved();
        if (path_within(step, place_)) refuse("holds a step of the {}'s run, which is never replaced");
        const std::optional<std::string> in_step = path_within(place_, step);
        if (in_step && step.path != own.path && changes_step(step, *in_step))
          refuse("is inside a step of the {}'s run, which would then read differently");
      }
    }
  }

  void require_no_new_step(const std::string& in_run, const orbax::Steps& steps) const {
    const std::string name = first_part(in_run);
    const std::string prefix = name.substr(0, name.rfind('_') + 1);
    const bool counts =
        prefix == steps.prefix || orbax::is_usual_prefix(prefix) || !orbax::is_usual_prefix(steps.prefix);
    if (writes_orbax_ && orbax::may_name_a_step(name) && counts)
      refuse("would become a step of the {}'s run, which would then read differently");
  }

  void spare_model_folder() const {
    const std::optional<std::string> inside = path_within(place_, read_);
    if (!inside) return;
    if (is_read_folder(first_part(*inside))) refuse(kIsInside);
    if (!is_file_ || inside->find('/') != std::string::npos) return;
    // Further files are ignored only beside model.safetensors or an index that does not list them.
    const bool is_settled =
        (read_ / safetensors::kSingleFile).is_file() || (read_ / safetensors::kIndexFile).is_file();
    if (place_.stat() && !(read_ / safetensors::sidecar_beside(*inside)).is_file())
      refuse("is a file of the {}, which is never replaced");
    if (*inside == safetensors::kSingleFile || *inside == safetensors::kAdapterFile ||
        (!is_settled && holds_safetensors(read_)))
      refuse(kIsInside);
  }

  const Location& place_;
  const bool is_file_;
  const bool writes_orbax_;
  const Input& input_;
  const Location read_;
};

[[noreturn]] void refuse_foreign_file(const Location& place, const std::string& foreign) {
  const std::string holds =
      foreign == place.name() && !place.is_folder() ? "" : ": it holds " + printable(foreign);
  throw advise(invalid("{} exists, and is not just a checkpoint{}", place.shown(), holds), {},
               "give another destination: even --overwrite replaces only one checkpoint");
}

}  // namespace

Destination resolve_destination(const Location& given, Destination::Kind kind) {
  const Location place = given.resolved();
  if (place.path.find(kUnfinishedSuffix) != std::string::npos)
    throw invalid("{} would look unfinished, as its path has {} in it", given.shown(), kUnfinishedSuffix);
  for (const std::string_view suffix : {".gguf", ".bin", ".pt", ".pth"}) {
    if (given.path.ends_with(suffix))
      throw advise(invalid("{} files are not written", suffix), {}, "name a folder or a .safetensors file");
  }
  if (!place.store->traits().is_writable)
    throw advise(invalid("{} can only be read", given.shown()), {}, "write to a folder or a bucket");
  return destination_at(place, kind);
}

void require_spared(const Destination& destination, bool writes_orbax, const Input& input) {
  Guard(destination, writes_orbax, input).require_spared();
  for (const Location& shard : input.shards) require_file_spared(destination, shard, input.role);
}

void require_file_spared(const Destination& destination, const Location& file, const std::string& role) {
  if (path_within(file.resolved(), destination.place)) refuse(destination.place, kHolds, role);
}

std::vector<Entry> files_to_replace(const Destination& destination, const Permission& permission) {
  const Location& place = destination.place;
  const bool is_file = destination.kind == Destination::Kind::kFile;
  const std::optional<Entry> entry = place.stat();
  // A bucket's policy may forbid listing the folders above.
  if (const Location above = entry || place.store->traits().is_remote ? place : place.nearest_existing();
      above.path != place.path && !above.is_folder()) {
    throw invalid("cannot write {}: {} is a file", place.shown(), above.shown());
  }
  if (!entry && !is_file) return {};
  if (entry && entry->is_folder == is_file) {
    throw invalid("{} is a {}, and the output is a {}", place.shown(), is_file ? "folder" : "file",
                  is_file ? "file" : "folder");
  }
  if (const std::optional<std::string> foreign = is_file ? std::nullopt : first_foreign_file(place))
    refuse_foreign_file(place, *foreign);
  SortedFiles files = sort_files(destination, occupants(destination));
  if (!files.others.empty()) refuse_foreign_file(place, files.others.front().name);
  // A sidecar whose file has been deleted needs no permission to be replaced. The listing decides, as the
  // file may have appeared since it was first looked for.
  const bool is_taken =
      is_file ? std::ranges::count(files.own, place.name(), &Entry::name) > 0 : !files.own.empty();
  if (is_taken && !permission.overwrite)
    throw advise(invalid("{} exists", place.shown()), {},
                 fmt::format("{} to replace it", permission.how_to_ask));
  return std::move(files.own);
}

std::string lack_of_space(const Location& where, std::int64_t bytes, std::string_view purpose) {
  if (where.store->traits().is_remote) return {};
  const Location folder = where.nearest_existing();
  const std::optional<std::int64_t> free = folder.store->free_bytes(folder.path);
  if (!free || *free >= bytes) return {};
  return fmt::format("not enough disk space: {} needs {}, and {} has {} free", purpose, format_bytes(bytes),
                     folder.shown(), format_bytes(*free));
}

}  // namespace tensorferry
