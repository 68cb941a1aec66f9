#include "format/orbax/names.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "core/error.h"
#include "core/text.h"
#include "format/limits.h"
#include "format/model_files.h"
#include "format/ocdbt/database.h"
#include "format/orbax/tree_metadata.h"
#include "format/sidecar.h"

namespace tensorferry::orbax {
namespace {

constexpr auto kOwnFiles =
    std::to_array<std::string_view>({kTreeFile, kStringsFile, kShardingFile, "array_metadatas", kStepFile,
                                     kCommitMarker, kSidecarFile, kCarriedFolder, ocdbt::kManifestFile});

std::string spelled(const Path& path) {
  std::string text;
  for (const Key& key : path) text += fmt::format("[\"{}\"]", printable(key.text));
  return text;
}

void require_tree(const Tree& tree) {
  auto paths = mapped(tree, [](const Leaf& leaf) { return &leaf.path; });
  std::ranges::sort(paths, [](const Path* a, const Path* b) { return *a < *b; });
  for (std::size_t i = 1; i < paths.size(); ++i) {
    if (std::ranges::mismatch(*paths[i - 1], *paths[i]).in1 != paths[i - 1]->end()) continue;
    throw invalid("{} cannot be both a leaf and a level above {}", spelled(*paths[i - 1]),
                  spelled(*paths[i]));
  }
}

// TensorStore's file driver takes a backslash for a slash, and keeps one suffix for its locks.
void require_folder_name(const std::string& name) {
  constexpr std::size_t kMaxFileNameBytes = 255;
  for (const std::string& part : split(name, '/')) {
    std::string_view fault;
    if (part.find('\\') != std::string::npos) fault = "with a backslash";
    if (part.ends_with(".__lock")) fault = "that ends in .__lock";
    if (part.size() > kMaxFileNameBytes) fault = "of more than 255 bytes";
    if (fault.empty()) continue;
    throw advise(
        invalid("'{}' cannot be the name of an Orbax array without OCDBT", printable(name.substr(0, 200))),
        fmt::format("each array is then a folder, and Orbax cannot load one with a name {}.", fault),
        "rename the key, or save with OCDBT, which is the default");
  }
}

}  // namespace

std::string folder_of_array(const Location& item, const std::string& name) {
  if (name.find('\\') == std::string::npos || (item / name).is_folder()) return name;
  std::string folder = name;
  std::ranges::replace(folder, '\\', '/');
  if (folder.ends_with('/')) folder.pop_back();
  return folder;
}

void require_distinct_names(const Tree& tree, bool ocdbt) {
  leaf_quota().add(tree.size());
  require_tree(tree);
  std::unordered_map<std::string, const Leaf*> leaves;
  for (const Leaf& leaf : tree) {
    if (leaf.path.size() > kMaxPathKeys)
      throw invalid("a path has more than the limit of {} keys", kMaxPathKeys);
    if (leaf.kind > Leaf::Kind::kString) continue;
    const auto [named, is_new] = leaves.try_emplace(stored_name(leaf.path), &leaf);
    const std::string& name = named->first;
    if (!is_new) {
      throw advise(invalid("{} and {} would share the stored name {}", spelled(named->second->path),
                           spelled(leaf.path), printable(name)),
                   "Orbax joins keys with dots, and would load one value for both.", "rename one of them");
    }
    const bool is_taken = !ocdbt && std::ranges::count(kOwnFiles, name.substr(0, name.find('/'))) > 0;
    if (name.size() > kMaxTensorNameBytes)
      throw invalid("the name {}... has {} bytes, and the limit is {}", printable(name.substr(0, 60)),
                    name.size(), kMaxTensorNameBytes);
    if (!leaf.path.empty() && (!stays_inside(name) || is_taken))
      throw invalid("'{}' cannot be the name of an Orbax array", printable(name.substr(0, 200)));
    if (!ocdbt && leaf.kind != Leaf::Kind::kString) require_folder_name(name);
  }
  // A slash makes folders without OCDBT, and nested objects among the strings.
  for (const auto& [name, leaf] : leaves) {
    for (std::size_t slash = name.find('/'); slash != std::string::npos; slash = name.find('/', slash + 1)) {
      const auto above = leaves.find(name.substr(0, slash));
      if (above == leaves.end() || (ocdbt && above->second->tensor)) continue;
      throw invalid("{} would be stored inside {}", spelled(leaf->path), spelled(above->second->path));
    }
  }
}

}  // namespace tensorferry::orbax
