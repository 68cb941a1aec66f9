#include <unistd.h>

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

// pip puts the package's own command beside this program.
[[noreturn]] void exec_python(const char* flag, char** argv) {
  std::error_code error;
  std::string script =
      std::filesystem::canonical("/proc/self/exe", error).replace_filename("tensorferry-python");
  argv[0] = script.data();
  if (!error) ::execv(argv[0], argv);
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
