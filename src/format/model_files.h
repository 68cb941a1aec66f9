// The files that make a folder of weights into a model: config, tokenizer, chat template, code, licence.
#pragma once
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "store/store.h"

namespace tensorferry {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kModulesFile = "modules.json";  // it marks a model of sentence-transformers
inline constexpr const char* kTemplateFolder = "additional_chat_templates";

// Holds the model files of a tree that transformers cannot load, so that nothing takes it for one that it
// can.
inline constexpr const char* kCarriedFolder = "huggingface";

// A file that has a model file's name, but is not read or carried.
struct RejectedFile {
  std::string name;
  std::string message;     // one line, with the path, the reason and the fix
  bool is_damage = false;  // the model needs the file, and it is unusable in the source too
};

// Maps names inside a model folder to the files, and remembers what the search for them skipped.
struct ModelFiles : std::map<std::string, Location> {
  using map::map;

  std::vector<RejectedFile> rejected;
  std::vector<std::string> unrelated;  // the names of other files there, which belong to no checkpoint

  // Adds the files of `other` whose names are new, and all that it skipped.
  void merge(const ModelFiles& other);

  // Returns the names of all files that the search saw.
  [[nodiscard]] std::vector<std::string> all_names() const;

  // Returns why the file `name` was rejected, or null if it was not.
  [[nodiscard]] const RejectedFile* rejection_of(std::string_view name) const;
};

// Returns whether the name alone makes a file part of a model. That is never so for code, which counts only
// where a config names it.
[[nodiscard]] bool is_model_file(std::string_view name);

// Returns the model files of `folder`, or none if there is no such folder. A file may be a link, or lie in a
// linked folder, where that is safe to follow. A `folder` named kCarriedFolder is not trusted if it is a
// link.
[[nodiscard]] ModelFiles find_model_files(const Location& folder);

// Returns whether `file` begins with the structure that the model file `name` has.
[[nodiscard]] bool starts_like(std::string_view name, const Location& file);

// Throws Error if `file` exists and find_model_files() would reject it.
void require_accepted(const Location& file);

}  // namespace tensorferry
