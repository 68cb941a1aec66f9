#include "cli/program.h"

#include <fmt/core.h>
#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "cli/perform.h"
#include "cli/progress.h"
#include "cli/render.h"
#include "cli/render_proof.h"
#include "core/json.h"
#include "core/text.h"

namespace tensorferry::cli {
namespace {

enum Status { kYes = 0, kNo = 1, kFailed = 2 };

std::atomic<bool> interrupted = false;
std::atomic<int> interrupting_signal = 0;

void on_interrupt(int signal) {
  interrupting_signal = signal;
  interrupted = true;
}

void prepare_process() {
  // The first signal asks for a clean stop, and a second one kills.
  struct sigaction action {};
  action.sa_handler = on_interrupt;
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : {SIGINT, SIGTERM}) ::sigaction(signal, &action, nullptr);
  // With glibc's fast bins, freeing a large tree leaves a long list that the next allocation has to merge.
  ::mallopt(M_MXFAST, 0);
  // Left to adapt, glibc would let every thread keep the largest decoder that it ever freed.
  ::mallopt(M_MMAP_THRESHOLD, 4 << 20);
  ::mallopt(M_TRIM_THRESHOLD, 8 << 20);
  // A file size limit is then an error like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  // Each chunk in the scratch folder, and each shard being written, is an open file.
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
}

// The library escapes what it quotes. This is the net below that.
void show(std::FILE* stream, std::string_view text) {
  const auto is_control = [](char c) {
    return c != '\n' && c != '\t' && std::iscntrl(static_cast<unsigned char>(c)) != 0;
  };
  std::string safe;
  for (const std::string& line : split(text, '\n'))
    safe += (std::ranges::any_of(line, is_control) ? printable(line) : line) + "\n";
  std::fwrite(safe.data(), 1, safe.size() - 1, stream);
}

Report perform_with_progress(Arguments arguments) {
  ProgressBar bar;
  arguments.resources.cancel = &interrupted;
  if (!arguments.quiet)
    arguments.resources.progress = [&](std::int64_t done, std::int64_t total) { bar.update(done, total); };
  TokenEcho echo(arguments.tokenizer.get());
  if (!arguments.json) {
    arguments.generate.on_token = [&](std::int64_t id) {
      show(stdout, echo.next(id));
      std::fflush(stdout);
    };
  }
  return perform(arguments);
}

std::string notes_of(const std::vector<std::string>& notes) {
  std::string text;
  for (const std::string& note : notes) text += "note: " + note + "\n";
  return text;
}

template <class Kind>
Status present(const Kind& report, const Arguments& arguments) {
  if (arguments.json) {
    std::puts(to_json(report).c_str());
  } else if constexpr (std::is_same_v<Kind, GenerateReport>) {
    // The tokens are the result, and are out already.
    std::puts("");
    std::fflush(stdout);
    if (!arguments.quiet) show(stderr, notes_of(report.notes) + render(report));
  } else {
    show(stdout, (arguments.quiet ? "" : notes_of(report.notes)) + render(report));
  }
  if constexpr (requires { report.ok; }) return report.ok ? kYes : kNo;
  if constexpr (std::is_same_v<Kind, DiffReport>) return report.equal ? kYes : kNo;
  return kYes;
}

Status dispatch(const Arguments& arguments) {
  if (arguments.command != "recipes") {
    return std::visit([&](const auto& report) { return present(report, arguments); },
                      perform_with_progress(arguments));
  }
  if (arguments.json) {
    std::puts(recipes_json(arguments.first).c_str());
  } else {
    show(stdout, arguments.first.empty() ? render(list_recipes()) : recipe_text(arguments.first));
  }
  return kYes;
}

Status run_command(const std::vector<std::string>& words, const Extension& extend) try {
  std::optional<Arguments> arguments = parse_arguments(words);
  if (arguments) extend(*arguments);
  const Status status = arguments ? dispatch(*arguments) : kYes;
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    throw Error(Error::Kind::kIo, "cannot write the result to stdout");
  return status;
} catch (const std::exception& error) {
  show(stderr, fmt::format("error: {}\n", error.what()));
  if (std::ranges::count(words, "--json") > 0)
    show(stdout, fmt::format("{{\"error\":{}}}\n", json_string(error.what())));
  return kFailed;
}

}  // namespace

int run_program(const std::vector<std::string>& words, const Extension& extend) {
  prepare_process();
  const Status status = run_command(words, extend);
  // Dying of the signal is what makes a calling shell stop its script too.
  if (interrupted && std::fflush(stdout) == 0 && status == kFailed) std::raise(interrupting_signal);
  return status;
}

}  // namespace tensorferry::cli
