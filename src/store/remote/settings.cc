#include "store/remote/settings.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "core/error.h"
#include "core/text.h"
#include "store/descriptor.h"
#include "store/remote/at_exit.h"
#include "store/remote/waits.h"

namespace tensorferry::remote {
namespace {

using OwnedFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

constexpr std::int64_t kMaxBytes = kMiB;

void require_short(const std::string& text, const std::string& what) {
  if (std::ssize(text) > kMaxBytes)
    throw invalid("{} gives more than the limit of {}", printable(what), format_bytes(kMaxBytes));
}

// The shell stays in this process group, so that it can ask for a password on the terminal.
pid_t start_shell(std::string command, int output, const std::string& what) {
  std::string shell = "sh";
  std::string flag = "-c";
  const std::array<char*, 4> words{shell.data(), flag.data(), command.data(), nullptr};
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  pid_t child = 0;
  const int cause = ::posix_spawn(&child, "/bin/sh", &actions, nullptr, words.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (cause == 0) return child;
  errno = cause;
  throw system_error("run", what);
}

}  // namespace

std::string setting(std::initializer_list<const char*> names, const std::string& otherwise) {
  for (const char* name : names) {
    const char* given = std::getenv(name);
    if (std::string value = boost::trim_copy(std::string(given != nullptr ? given : "")); !value.empty())
      return value;
  }
  return otherwise;
}

std::string path_setting(std::initializer_list<const char*> names, const std::string& otherwise) {
  const std::string path = setting(names, otherwise);
  return (path + "/").starts_with("~/") ? setting({"HOME"}, "/nonexistent") + path.substr(1) : path;
}

bool is_switched_on(const char* name) {
  const std::string value = boost::to_lower_copy(setting({name}));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

std::string text_of_file(const std::string& path) {
  const OwnedFile file(std::fopen(path.c_str(), "re"), std::fclose);
  if (!file && (errno == ENOENT || errno == ENOTDIR)) return {};
  if (!file) throw system_error("read", path);
  std::string text(kMaxBytes + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  require_short(text, path);
  return boost::trim_copy(text);
}

std::string output_of(const std::string& command, const std::string& what) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw system_error("run", what);
  const AtExit close_pipe([&] {
    for (const int end : ends) ::close(end);
  });
  const pid_t child = start_shell(command, ends[1], what);
  AtExit kill_child([&] {
    ::kill(child, SIGKILL);
    ::waitpid(child, nullptr, 0);
  });
  // The output ends with the command, and not with the pipe, which a forked child may hold open.
  std::string output;
  int status = 0;
  pid_t ended = 0;
  for (const Wait wait;; wait.check()) {
    if (ended == 0) ended = ::waitpid(child, &status, WNOHANG);
    if (ended != 0) kill_child.dismiss();
    pollfd readable{ends[0], POLLIN, 0};
    const int ready = ::poll(&readable, 1, ended == 0 ? kWaitSlice.count() : 0);
    if (ready == 0 && ended != 0) break;
    std::array<char, 4 * kKiB> piece;
    const ssize_t count = ready > 0 ? ::read(ends[0], piece.data(), piece.size()) : 0;
    if (count > 0) output.append(piece.data(), count);
    require_short(output, what);
  }
  if (ended != child || status != 0) throw io_error("{} failed", what);
  return boost::trim_copy(output);
}

bool runs_on(std::string_view vendor) {
  for (const char* field : {"sys_vendor", "product_name", "bios_version"}) {
    std::string value;
    std::getline(std::ifstream(std::string("/sys/class/dmi/id/") + field), value);
    if (boost::to_lower_copy(value).find(vendor) != std::string::npos) return true;
  }
  return false;
}

}  // namespace tensorferry::remote
