// Reads what the services' own tools have left in the environment and on this machine.
#pragma once
#include <initializer_list>
#include <string>

namespace tensorferry::remote {

// Returns the first of these environment variables that is not blank, without the white space around it, or
// else `otherwise`.
[[nodiscard]] std::string setting(std::initializer_list<const char*> names,
                                  const std::string& otherwise = {});
// Works like setting(), and expands a leading ~ to the home folder.
[[nodiscard]] std::string path_setting(std::initializer_list<const char*> names,
                                       const std::string& otherwise);
[[nodiscard]] bool is_switched_on(const char* name);

// Returns a file's text without the white space around it, or an empty string if there is no such file.
[[nodiscard]] std::string text_of_file(const std::string& path);

// Returns what the shell command prints. An Error names only `what`, as the command may hold a secret.
[[nodiscard]] std::string output_of(const std::string& command, const std::string& what);

// Returns whether the firmware names `vendor`. Elsewhere, a metadata server's address may be anybody's.
[[nodiscard]] bool runs_on(std::string_view vendor);

}  // namespace tensorferry::remote
