#include "format/model_files.h"

#include <algorithm>
#include <optional>
#include <set>

#include "core/error.h"
#include "format/file_names.h"
#include "format/model_file_types.h"
#include "format/sidecar.h"

namespace tensorferry {
namespace {

// This is enough to recognize any model file, however long it is.
constexpr std::int64_t kSampleBytes = kMiB;
// Configs and code that are longer are not searched for the names of other files.
constexpr std::int64_t kMaxReferrerBytes = 16 * kMiB;

// Returns whether the file is one that a checkpoint's reader accounts for.
bool is_checkpoint_data(std::string_view name) {
  return safetensors::is_weights_file(name) || name.ends_with(kSidecarFile) || name == kCommitMarker ||
         name == ocdbt::kManifestFile || name == orbax::kTreeFile || name == orbax::kStepFile ||
         name == orbax::kShardingFile || name == orbax::kStringsFile || name == orbax::kAggregateFile;
}

bool lies_below(const Location& file, const Location& folder) {
  return file.path.starts_with(folder.path + "/");
}

// The Hub's cache keeps content in REPOSITORY/blobs/HASH, or for all repositories in CACHE/blobs/HA/HASH.
// Both arguments are resolved.
bool is_hub_blob(const Location& file, const Location& model_folder) {
  const Location above = file.parent().parent();
  if (above.name() == "blobs") return (above / ".huggingface-shared-blobs").is_file();
  const Location snapshots = above / "snapshots";
  return file.parent().name() == "blobs" && snapshots.is_folder() &&
         (above.name().starts_with("models--") || lies_below(model_folder, snapshots));
}

bool has_content_of(std::string_view name, const Location& file) try {
  return starts_like(name, file);
} catch (const Error& error) {
  if (error.kind() == Error::Kind::kCancelled) throw;
  return false;  // Somebody else's file may not even be readable.
}

// One listing of a folder, and of the folders in it that hold model files.
class ModelFolder {
 public:
  explicit ModelFolder(const Location& folder) : folder_(folder), home_(folder) {
    if (!folder.store->traits().is_remote) {
      home_ =
          folder.name() == kCarriedFolder ? folder.parent().resolved() / kCarriedFolder : folder.resolved();
      is_link_ = folder.resolved().path != home_.path;
    }
    add_entries("", is_link_);
    if (!entries_.contains(kModulesFile))
      std::erase_if(entries_, [](const auto& each) {
        return each.first.find('/') != std::string::npos && !each.first.starts_with(kTemplateFolder);
      });
  }

  [[nodiscard]] ModelFiles find() const {
    std::vector<std::string> pending;
    std::set<std::string> unclaimed;
    for (const auto& [name, entry] : entries_) {
      if (is_model_file(name)) {
        pending.push_back(name);
      } else if (!name.starts_with('.') && !is_checkpoint_data(name)) {
        unclaimed.insert(name);
      }
    }
    // Most folders have nothing that a config could name, which saves reading the configs.
    const bool has_references = std::ranges::any_of(unclaimed, may_be_named_by_config);
    ModelFiles files;
    for (std::size_t i = 0; i < pending.size(); ++i) {
      const std::string name = pending[i];
      if (std::optional<RejectedFile> rejected = rejection_of(name)) {
        files.rejected.push_back(std::move(*rejected));
        continue;
      }
      files.emplace(name, folder_ / name);
      if (!has_references || !may_name_files(name) || entries_.at(name).size > kMaxReferrerBytes) continue;
      for (const std::string& named : files_named_by(name, (folder_ / name).read(kMaxReferrerBytes))) {
        if (unclaimed.erase(named) > 0) pending.push_back(named);
      }
    }
    for (const std::string& name : entries_.contains(kModulesFile) ? strays_ : std::vector<std::string>())
      files.rejected.push_back({name,
                                fmt::format("{} is left behind, and a module may need it. Copy it yourself",
                                            (folder_ / name).shown()),
                                false});
    if (!is_link_) files.unrelated.assign(unclaimed.begin(), unclaimed.end());
    return files;
  }

  [[nodiscard]] std::optional<RejectedFile> rejection_of(const std::string& name) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) return std::nullopt;
    const Entry& entry = found->second;
    const Location file = folder_ / name;
    const auto reject = [&](std::string_view reason, std::string_view fix, bool is_damage) {
      return RejectedFile{name, fmt::format("{} is left behind: {}. {}", file.shown(), reason, fix),
                          is_damage};
    };
    // A pipe or a device has size 0 too, and merely opening one can have effects.
    if (entry.size == 0) {
      return reject(
          entry.is_link && !file.stat() ? "it is a link to nothing" : "it is empty, or no regular file",
          "Put the real file in its place", !is_licence(name));
    }
    if (!entry.is_link) return std::nullopt;
    const Location target = file.resolved();
    if (is_own(target, name) || is_hub_blob(target, home_) || has_content_of(name, target))
      return std::nullopt;
    return reject(fmt::format("a link leads to {}, which is not recognized as such a file", target.shown()),
                  "If it belongs to the model, replace the link with a copy", name == kConfigFile);
  }

 private:
  void add_entries(const std::string& prefix, bool is_linked) {
    for (Entry& entry : (prefix.empty() ? folder_ : folder_ / prefix.substr(0, prefix.size() - 1)).list()) {
      entry.is_link = entry.is_link || is_linked;
      const std::string name = prefix + entry.name;
      if (entry.is_folder && (name == kTemplateFolder || is_model_file(name + "/" + kConfigFile)))
        add_entries(name + "/", entry.is_link);
      const bool is_in_module = !prefix.empty() && !prefix.starts_with(kTemplateFolder);
      if (is_in_module && !entry.name.starts_with('.') && (entry.is_folder || !is_model_file(name)))
        strays_.push_back(name);
      if (!entry.is_folder && (prefix.empty() || is_model_file(name)))
        entries_.emplace(name, std::move(entry));
    }
  }

  // Returns whether the link `name` stays in the folder, and ends at a model file. Only its name can vouch
  // for a licence or for code.
  [[nodiscard]] bool is_own(const Location& target, const std::string& name) const {
    if (!lies_below(target, home_)) return false;
    const std::string inside = target.path.substr(home_.path.size() + 1);
    const bool is_namesake = (is_licence(name) || name.ends_with(".py")) && target.name() == name;
    return is_model_file(inside) || (is_namesake && !inside.starts_with('.'));
  }

  Location folder_;
  Location home_;  // where the files really are unless a link leads elsewhere
  bool is_link_ = false;
  std::vector<std::string> strays_;       // what else lies in the folders of sentence-transformers' modules
  std::map<std::string, Entry> entries_;  // `is_link` is also set for the files of a linked folder
};

}  // namespace

void ModelFiles::merge(const ModelFiles& other) {
  insert(other.begin(), other.end());
  for (const RejectedFile& file : other.rejected) {
    if (std::ranges::count(rejected, file.message, &RejectedFile::message) == 0) rejected.push_back(file);
  }
  append(unrelated, other.unrelated);
  std::ranges::sort(unrelated);
  unrelated.erase(std::unique(unrelated.begin(), unrelated.end()), unrelated.end());
}

std::vector<std::string> ModelFiles::all_names() const {
  std::vector<std::string> names = unrelated;
  for (const auto& [name, file] : *this) names.push_back(name);
  return names;
}

const RejectedFile* ModelFiles::rejection_of(std::string_view name) const {
  const auto found = std::ranges::find(rejected, name, &RejectedFile::name);
  return found == rejected.end() ? nullptr : &*found;
}

bool is_model_file(std::string_view name) { return is_licence(name) || is_loaded_by_name(name); }

ModelFiles find_model_files(const Location& folder) {
  if (!folder.is_folder()) return {};
  ModelFiles files = ModelFolder(folder).find();
  // An adapter beside a model is not carried, and transformers would look for its weights.
  if (files.contains(kConfigFile) || files.rejection_of(kConfigFile) != nullptr)
    files.erase(kAdapterConfigFile);
  return files;
}

bool starts_like(std::string_view name, const Location& file) {
  const std::unique_ptr<InputFile> input = file.open();
  std::string sample(std::min(input->entry().size, kSampleBytes), '\0');
  input->read(0, std::as_writable_bytes(std::span(sample)));
  return parses_as(name, sample);
}

void require_accepted(const Location& file) {
  if (const auto rejected = ModelFolder(file.parent()).rejection_of(file.name()))
    throw invalid("{}", rejected->message);
}

}  // namespace tensorferry
