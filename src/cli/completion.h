// Completion in bash, zsh and fish. A shell's script knows no flag: it asks the program at each Tab.
#pragma once
#include <string>
#include <vector>

namespace tensorferry::cli {

// The hidden command that the scripts call. It prints the lines, and exits with 0 if a path may stand there.
inline constexpr const char* kCompleteCommand = "__complete";

struct Completion {
  std::string lines;  // each a word, and perhaps a tab and its description
  bool takes_path = false;
};

// `words` follow the program's name. The last is the one being typed, and may be empty.
[[nodiscard]] Completion complete(std::vector<std::string> words);

// For `bash`, `zsh` or `fish`.
[[nodiscard]] const char* completion_script(const std::string& shell);

}  // namespace tensorferry::cli
