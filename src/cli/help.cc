#include <fmt/format.h>

#include "cli/flags.h"
#include "cli/screen.h"
#include "core/text.h"

namespace tensorferry::cli {
namespace {

std::string entry(const std::string& label, const std::string& help, std::size_t indent) {
  const bool has_room = label.size() + 4 <= indent;
  return (has_room ? "" : "  " + label + "\n") +
         wrapped(split(help, ' '), fmt::format("  {:{}}", has_room ? label : "", indent - 2), indent,
                 page_columns());
}

std::string label_of(const CLI::Option& flag) {
  const std::string letter = flag.get_snames().empty() ? "" : "-" + flag.get_snames().front() + ", ";
  return letter + flag.get_name() + (flag.get_items_expected_max() > 0 ? " " + flag.get_type_name() : "");
}

// An indented line is an example, and is not wrapped.
std::string paragraphs(const std::string& text) {
  std::string lines;
  for (const std::string& line : split(text, '\n'))
    lines += line.starts_with(' ') ? line + "\n" : wrapped(split(line, ' '), "", 0, page_columns());
  return lines;
}

}  // namespace

std::string usage_of(const CLI::App& command) {
  if (command.get_parent() == nullptr) return "tensorferry COMMAND ...";
  std::string usage = "tensorferry " + command.get_name();
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_positional())
      usage += option->get_required() ? " " + option->get_name() : " [" + option->get_name() + "]";
  }
  return usage + " [FLAGS]";
}

std::string help_of(const CLI::App& command) {
  const std::size_t indent = command.get_parent() == nullptr ? 15 : 20;
  std::string text =
      fmt::format("{}\nUsage: {}\n\n", paragraphs(command.get_description()), usage_of(command));
  for (const CLI::App* inner : command.get_subcommands({}))
    text += entry(inner->get_name(), inner->get_description(), indent);

  std::vector<const CLI::Option*> flags;
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_positional()) text += entry(option->get_name(), option->get_description(), indent);
    if (option->nonpositional() && option != command.get_help_ptr()) flags.push_back(option);
  }
  flags.push_back(command.get_help_ptr());
  while (!flags.empty()) {
    const std::string heading = flags.front()->get_group();
    text += "\n" + heading + ":\n";
    for (const CLI::Option* flag : flags) {
      if (flag->get_group() == heading) text += entry(label_of(*flag), flag->get_description(), indent);
    }
    std::erase_if(flags, [&](const CLI::Option* flag) { return flag->get_group() == heading; });
  }
  return command.get_footer().empty() ? text : text + "\n" + paragraphs(command.get_footer());
}

}  // namespace tensorferry::cli
