#include "cli/arguments.h"

#include <fmt/format.h>

#include "cli/flags.h"
#include "cli/screen.h"
#include "core/error.h"
#include "core/lists.h"
#include "core/text.h"

namespace tensorferry::cli {
namespace {

// Returns the subcommand that was named, or else the program.
const CLI::App& chosen(const CLI::App& program) {
  return program.get_subcommands().empty() ? program : *program.get_subcommands().front();
}

std::string unknown_command(const CLI::App& program, const std::string& word) {
  if (word.starts_with('-')) return fmt::format("a command comes first, before '{}'", printable(word));
  const auto known =
      mapped(program.get_subcommands({}), [](const CLI::App* each) { return each->get_name(); });
  return fmt::format("there is no command '{}'; {}", printable(word), suggest(word, known));
}

std::string unknown_flag(const CLI::App& command, const std::string& flag) {
  const std::string problem = fmt::format("{} has no flag '{}'", command.get_name(), printable(flag));
  std::vector<std::string> owners;
  for (const CLI::App* other : command.get_parent()->get_subcommands({})) {
    if (other->get_option_no_throw(flag) != nullptr) owners.push_back(other->get_name());
  }
  if (!owners.empty()) return fmt::format("{}; it belongs to {}", problem, listed(owners));
  std::vector<std::string> known;
  for (const CLI::Option* option : command.get_options()) {
    if (option->nonpositional()) known.push_back(option->get_name());
  }
  // Only a near match is shown: the help lists all flags better, and any letter is near to every short flag.
  const std::string near = suggest(flag, known);
  return flag.starts_with("--") && near.ends_with('?') ? fmt::format("{}; {}", problem, near) : problem;
}

std::string problem_of(const CLI::App& program, const CLI::ParseError& error,
                       const std::vector<std::string>& words) {
  const CLI::App& command = chosen(program);
  std::vector<std::string> extras = program.remaining(true);
  std::erase(extras, "--");
  if (!extras.empty()) {
    const std::string& word = extras.front();
    if (&command == &program || word == words.front()) return unknown_command(program, word);
    if (word.starts_with('-')) return unknown_flag(command, word.substr(0, word.find('=')));
    return fmt::format("'{}' is one argument too many", printable(word));
  }
  if (dynamic_cast<const CLI::ArgumentMismatch*>(&error) == nullptr) return printable(error.what());
  for (const CLI::Option* option : command.get_options()) {
    if (option->count() > 1 && !option->get_trigger_on_parse())
      return option->get_name() + " is given more than once";
  }
  return printable(words.back()) + " needs a value";
}

// Returns the words in reverse order, as CLI11 takes them.
std::vector<std::string> prepared(const std::vector<std::string>& words) {
  std::vector<std::string> stack;
  for (const std::string& word : words) {
    // After a bare `=`, CLI11 would take the next word for the value.
    const bool is_bare = word.starts_with("--") && word.find('=') == word.size() - 1;
    stack.push_back(word.substr(0, word.size() - (is_bare ? 1 : 0)));
    if (is_bare) stack.emplace_back();
  }
  std::ranges::reverse(stack);
  if (stack.back() == "help") {
    stack.pop_back();
    stack.insert(stack.begin(), "--help");
  }
  return stack;
}

}  // namespace

std::optional<Arguments> parse_arguments(const std::vector<std::string>& words) {
  Arguments arguments;
  const std::unique_ptr<CLI::App> program = define_program(arguments);
  if (words.empty()) throw invalid("a command is needed\n\n{}", CLI::detail::trim_copy(help_of(*program)));
  try {
    program->parse(prepared(words));
    arguments.command = chosen(*program).get_name();
    return arguments;
  } catch (const CLI::CallForVersion& version) {
    show(stdout, fmt::format("{}\n", version.what()));
  } catch (const CLI::CallForHelp&) {
    show(stdout, help_of(chosen(*program)));
  } catch (const CLI::ParseError& error) {
    const CLI::App& command = chosen(*program);
    throw advise(
        invalid("{}\n\nusage: {}", problem_of(*program, error, words), usage_of(command)), {},
        fmt::format("see `tensorferry {}--help`", command.get_parent() ? command.get_name() + " " : ""));
  }
  return std::nullopt;
}

}  // namespace tensorferry::cli
