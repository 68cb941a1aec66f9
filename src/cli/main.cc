#include <unistd.h>

#include <array>
#include <filesystem>

#include "cli/program.h"
#include "core/error.h"
#include "core/text.h"

namespace tensorferry::cli {
namespace {

// Returns the flag of this command that needs the Python package, or null.
const char* package_flag(const Arguments& arguments) {
  if (arguments.prompt) return "--prompt";
  return arguments.ray.empty() ? nullptr : "--ray";
}

// pip puts the package's own command beside this program. auditwheel moves the program, and leaves a script
// in its place, whose path comes as argv[0].
[[noreturn]] void exec_python(const char* flag, char** argv) {
  for (const std::filesystem::path& program : std::array<std::filesystem::path, 2>{"/proc/self/exe", *argv}) {
    std::error_code error;
    std::string script = std::filesystem::canonical(program, error).replace_filename("tensorferry-python");
    argv[0] = script.data();
    // A bare name was found on the PATH, and not in the working folder.
    if (!error && program.has_parent_path()) ::execv(argv[0], argv);
  }
  std::string command = "python -m tensorferry";
  while (*++argv != nullptr) command += fmt::format(" {}", shell_word(*argv));
  throw advise(
      invalid("{} needs tensorferry's Python package, which is not installed beside this program", flag), {},
      "install the package with pip, and run\n  " + command);
}

}  // namespace
}  // namespace tensorferry::cli

int main(int argc, char** argv) {
  using namespace tensorferry::cli;
  return run_program({argv + 1, argv + argc}, [&](const Arguments& arguments) {
    if (const char* flag = package_flag(arguments)) exec_python(flag, argv);
  });
}
