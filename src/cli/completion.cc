#include "cli/completion.h"

#include <fmt/format.h>

#include "cli/flags.h"
#include "core/text.h"
#include "recipe/catalog.h"

namespace tensorferry::cli {
namespace {

constexpr const char* kBashScript = R"sh(# Completion for tensorferry in bash.
_tensorferry() {
  local lines word
  lines=$("${1/#\~/$HOME}" __complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" "$2" 2>/dev/null) &&
    compopt -o default -o plusdirs
  COMPREPLY=()
  while read -r word _; do
    if [[ $word ]]; then COMPREPLY+=("$word"); fi
  done <<<"$lines"
}
complete -F _tensorferry tensorferry
)sh";

constexpr const char* kZshScript = R"sh(#compdef tensorferry
_tensorferry() {
  local lines takes_path result=1
  lines=$(${~words[1]} __complete "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null) && takes_path=1
  local -a names=(${${(f)lines}/$'\t'/:})
  _describe name names && result=0
  compset -P '--*='
  [[ -n $takes_path ]] && _files && result=0
  return result
}
if [[ $funcstack[1] == _tensorferry ]]; then _tensorferry; else compdef _tensorferry tensorferry; fi
)sh";

constexpr const char* kFishScript = R"sh(# Completion for tensorferry in fish.
function __tensorferry_complete
    set -l words (commandline -opc)
    set -l typed (commandline -ct)
    set -l program (string replace -r '^~' $HOME -- $words[1])
    $program __complete $words[2..] "$typed" 2>/dev/null
end
complete -c tensorferry -f -a '(__tensorferry_complete)'
complete -c tensorferry -F -n '__tensorferry_complete >/dev/null'
)sh";

// Returns the values that an option with this type name accepts.
std::vector<std::string> choices_of(const std::string& type) {
  if (type.find('|') != std::string::npos) return split(type, '|');
  if (type == "STEP") return {"latest"};
  if (type == "STEPS") return {"last:"};
  if (type == "RECIPE") return builtin_names();
  std::vector<std::string> models;
  if (type != "NAME" && type != "MODEL") return models;
  for (const RecipeInfo& recipe : list_recipes())
    models.insert(models.end(), recipe.models.begin(), recipe.models.end());
  return models;
}

const CLI::Option* flag_with_value(const CLI::App& command, const std::string& word) {
  const CLI::Option* flag = word.starts_with("--") ? command.get_option_no_throw(word) : nullptr;
  return flag != nullptr && flag->get_items_expected_max() > 0 ? flag : nullptr;
}

}  // namespace

Completion complete(std::vector<std::string> words) {
  std::erase(words, "=");  // bash splits `--to=hf` into three words
  if (words.empty()) return {};
  Arguments unused;
  const std::unique_ptr<const CLI::App> program = define_program(unused);
  const std::vector<const CLI::App*> named =
      program->get_subcommands([&](const CLI::App* command) { return command->get_name() == words.front(); });
  if (words.size() > 1 && named.empty()) return {};
  const CLI::App& command = words.size() > 1 ? *named.front() : *program;

  const std::string& typed = words.back();
  Completion completion;
  const auto offer = [&](const std::string& word, const std::string& help) {
    if (word.starts_with(typed))
      completion.lines += fmt::format("{}{}{}\n", word, help.empty() ? "" : "\t", help);
  };
  const auto offer_values = [&](const CLI::Option& option, const std::string& start) {
    const std::string type = option.get_type_name();
    for (const std::string& word : choices_of(type)) offer(start + word, "");
    completion.takes_path = type == "PATH" || type == "FILE" || type == "DIR" || type == "MODEL";
  };

  const std::size_t equals = typed.find('=');
  if (const CLI::Option* before =
          words.size() > 1 ? flag_with_value(command, words[words.size() - 2]) : nullptr) {
    offer_values(*before, "");
  } else if (const CLI::Option* joined =
                 equals < typed.size() ? flag_with_value(command, typed.substr(0, equals)) : nullptr) {
    offer_values(*joined, typed.substr(0, equals + 1));
  } else if (typed.starts_with('-')) {
    for (const CLI::Option* flag : command.get_options(&CLI::Option::nonpositional))
      offer(flag->get_name(), flag->get_description());
  } else if (&command == program.get()) {
    for (const CLI::App* each : command.get_subcommands({})) offer(each->get_name(), each->get_description());
  } else {
    offer_values(*command.get_options(&CLI::Option::get_positional).front(), "");
  }
  return completion;
}

const char* completion_script(const std::string& shell) {
  if (shell == "bash") return kBashScript;
  return shell == "zsh" ? kZshScript : kFishScript;
}

}  // namespace tensorferry::cli
