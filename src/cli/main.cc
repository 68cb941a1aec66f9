#include <unistd.h>

#include <filesystem>

#include "cli/program.h"
#include "core/error.h"
#include "core/text.h"

namespace tensorferry::cli {
namespace {

// The flag of this command that only the Python package can serve, if any.
const char* package_flag(const Arguments& arguments) {
  if (arguments.prompt) return "--prompt";
  return arguments.ray.empty() ? nullptr : "--ray";
}

// pip puts the package's own command beside this program.
[[noreturn]] void hand_over(const char* flag, char** argv) {
  std::error_code ignored;
  std::string script =
      std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename("tensorferry-python");
  argv[0] = script.data();
  if (!ignored) ::execv(argv[0], argv);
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
    if (const char* flag = package_flag(arguments)) hand_over(flag, argv);
  });
}
