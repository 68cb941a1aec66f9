// What the services' own tools have left in the environment and on this machine.
#pragma once
#include <initializer_list>
#include <string>

namespace tensorferry::remote {

// The first of these environment variables that is not blank, without the white space around it, or else
// `otherwise`.
[[nodiscard]] std::string setting(std::initializer_list<const char*> names,
                                  const std::string& otherwise = {});
// The same, with the home folder for a ~ in front.
[[nodiscard]] std::string path_setting(std::initializer_list<const char*> names,
                                       const std::string& otherwise);
[[nodiscard]] bool is_switched_on(const char* name);

// Without the white space around it. Empty if there is no such file.
[[nodiscard]] std::string text_of_file(const std::string& path);

// What the shell command prints. An Error names only `what`, as the command may hold a secret.
[[nodiscard]] std::string output_of(const std::string& command, const std::string& what);

// Whether the firmware names `vendor`. Elsewhere, a metadata server's address may be anybody's.
[[nodiscard]] bool runs_on(std::string_view vendor);

}  // namespace tensorferry::remote
