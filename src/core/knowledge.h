// Answers from recipes/sources.yaml, which holds what is known of the files that other tools save.
#pragma once
#include <optional>

#include "core/tree.h"
#include "core/value.h"
#include "tensorferry/error.h"

namespace tensorferry {

// Returns the entry `key` of that file.
[[nodiscard]] const Value::List& known(std::string_view key);
// Returns whether `name` fits one of the patterns of the entry `key`.
[[nodiscard]] bool is_known(std::string_view key, std::string_view name);

// What was seen of a checkpoint. Any of it may be empty.
struct Evidence {
  const Tree* tree = nullptr;
  std::string maker;               // the `format` in the safetensors metadata
  std::vector<std::string> files;  // the names in its folder
  std::vector<std::string> missing, surplus;
};

struct KnownCause {
  std::string cause;
  std::string fix;
  bool is_unusable = false;  // the files hold no model, whatever the config says
};

[[nodiscard]] std::optional<KnownCause> known_cause(const Evidence& evidence);

// Returns `error` with the cause and the fix that the evidence shows in place of its own, if it shows any.
[[nodiscard]] Error with_known_cause(const Error& error, const Evidence& evidence);

// A Git LFS pointer is no longer than this.
inline constexpr std::int64_t kMaxPointerBytes = 200;
[[nodiscard]] inline bool is_lfs_pointer(std::string_view start) {
  return start.starts_with("version https://git-lfs");
}
// Returns the error that `subject` is a Git LFS pointer.
[[nodiscard]] Error lfs_pointer_error(std::string_view subject);

}  // namespace tensorferry
