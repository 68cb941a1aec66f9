// Completes commands in bash, zsh and fish. The scripts list no flags: they ask the program at each Tab.
#pragma once
#include <string>
#include <vector>

namespace tensorferry::cli {

// The hidden command that the scripts call. It prints the candidates, and exits with 0 if a path is allowed.
inline constexpr const char* kCompleteCommand = "__complete";

struct Completion {
  std::string lines;  // each line is a candidate, with an optional tab and description
  bool takes_path = false;
};

// `words` follow the program's name. The last is the one being typed, and may be empty.
[[nodiscard]] Completion complete(std::vector<std::string> words);

// Returns the script for `bash`, `zsh` or `fish`.
[[nodiscard]] const char* completion_script(const std::string& shell);

}  // namespace tensorferry::cli
