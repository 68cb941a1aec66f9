#include "cli/program.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <malloc.h>

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "cli/completion.h"
#include "cli/perform.h"
#include "cli/progress.h"
#include "cli/render.h"
#include "cli/screen.h"
#include "core/error.h"
#include "core/json.h"
#include "core/names.h"
#include "core/stop.h"
#include "store/machine.h"
#include "store/remote/service.h"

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
  // With dynamic thresholds, glibc would let every thread keep the largest decoder that it ever freed.
  ::mallopt(M_MMAP_THRESHOLD, 4 << 20);
  ::mallopt(M_TRIM_THRESHOLD, 8 << 20);
  // Exceeding the file size limit then gives an error, as a full disk does.
  std::signal(SIGXFSZ, SIG_IGN);
  // A closed socket or a closed log must not end the job. show() handles a closed stdout.
  std::signal(SIGPIPE, SIG_IGN);
  allow_many_open_files();
}

Report perform_with_progress(Arguments arguments) {
  ProgressBar bar;
  TokenEcho echo(arguments.tokenizer.get());
  arguments.resources.cancel = &interrupted;
  if (!arguments.quiet) {
    arguments.resources.progress = [&](std::int64_t done, std::int64_t total) { bar.update(done, total); };
    remote::watch_pauses([](const std::string& note) { show(stderr, "note: " + note + "\n"); });
  }
  if (!arguments.json) arguments.generate.on_token = [&](std::int64_t id) { echo.add(id); };
  return perform(arguments);
}

template <class Kind>
std::string notes_of(const Kind& report) {
  if constexpr (requires { report.notes; }) {
    if (!report.notes.empty()) return fmt::format("note: {}\n", fmt::join(report.notes, "; "));
  }
  return "";
}

template <class Kind>
void present(const Kind& report, bool quiet) {
  show_labelled(stdout, render(report) + (quiet ? "" : notes_of(report)));
}

// The arguments come last, to be copied.
void present(const ConvertReport& report, bool quiet) {
  show_labelled(stdout, render(report) + (quiet ? "" : notes_of(report)) + render_arguments(report));
}

// The tokens are the result, and have already been printed.
void present(const Generation& generation, bool quiet) {
  if (!quiet) show_labelled(stderr, render(generation) + notes_of(generation));
}

void present(const RecipeText& recipe, bool /*quiet*/) { show(stdout, recipe.text); }

template <class Kind>
Status status_of(const Kind& report) {
  if constexpr (requires { report.ok; }) return report.ok ? kYes : kNo;
  if constexpr (requires { report.equal; }) return report.equal ? kYes : kNo;
  return kYes;
}

Status dispatch(const std::vector<std::string>& words, const Extension& extend) {
  if (!words.empty() && words.front() == kCompleteCommand) {
    const Completion completion = complete({words.begin() + 1, words.end()});
    show(stdout, completion.lines);
    return completion.takes_path ? kYes : kNo;
  }
  std::optional<Arguments> arguments = parse_arguments(words);
  if (!arguments) return kYes;
  if (arguments->command == "completions") {
    show(stdout, completion_script(arguments->first));
    return kYes;
  }
  const StopScope stop(&interrupted);
  extend(*arguments);
  const Report report = perform_with_progress(*arguments);
  if (arguments->json) {
    show(stdout, json_of(report));
    show(stdout, "\n");
  } else {
    std::visit([&](const auto& kind) { present(kind, arguments->quiet); }, report);
  }
  return std::visit([](const auto& kind) { return status_of(kind); }, report);
}

}  // namespace

int run_program(const std::vector<std::string>& words, const Extension& extend) try {
  prepare_process();
  return dispatch(words, extend);
} catch (const std::exception& failure) {
  const Error error = as_error(failure);
  // The terminal has echoed a ^C.
  if (interrupted && terminal_columns(stderr)) std::fputs(kWipeLine, stderr);
  show_labelled(stderr, fmt::format("error: {}\n", error.what()));
  if (std::ranges::count(words, "--json") > 0)
    std::printf("{\"error\":%s,\"kind\":\"%s\"}\n", json_string(error.what()).c_str(), name_of(error.kind()));
  std::fflush(stdout);
  // A calling shell stops its script only if this process dies of the signal.
  if (interrupted) std::raise(interrupting_signal);
  return kFailed;
}

}  // namespace tensorferry::cli
