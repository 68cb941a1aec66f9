#include "cli/arguments.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>

#include "core/error.h"
#include "core/names.h"
#include "core/text.h"
#include "engine/budget.h"
#include "recipe/suggest.h"

namespace tensorferry::cli {
namespace {

constexpr const char* kCheckpointHelp =
    "A run folder, a step, an item, a model folder or one safetensors file";

// An option whose values are the names of an enumeration.
template <class Enum, class Field, class Names>
void add_choice(CLI::App& command, const std::string& flag, Field& field, const Names& names,
                const std::string& help) {
  const std::vector<std::string> choices(names.begin(), names.end());
  const auto set = [&field, choices](const std::string& name) {
    field = static_cast<Enum>(std::ranges::find(choices, name) - choices.begin());
  };
  command.add_option_function<std::string>(flag, set, help)
      ->check(CLI::IsMember(choices).description(""))
      ->type_name(fmt::to_string(fmt::join(choices, "|")));
}

void add_output_flags(CLI::App& command, Arguments& arguments) {
  command.add_flag("--json", arguments.json, "Print the result as one JSON object")->group("Output");
  command.add_flag("-q,--quiet", arguments.quiet, "Show no progress and no notes")->group("Output");
}

CLI::App& add_command(CLI::App& app, const std::string& name, const std::string& help, Arguments& arguments) {
  CLI::App& command = *app.add_subcommand(name, help);
  const auto add = [&](const char* group, const char* flag, const char* value, auto& field,
                       const char* text) {
    return command.add_option(flag, field, text)->type_name(value)->group(group);
  };
  add("Source", "--step", "N", arguments.selection.step, "The step of a run [the newest]");
  add("Source", "--item", "NAME", arguments.selection.item, "The item of a step [the one with the weights]");
  add("Source", "--config", "PATH", arguments.model.config,
      "The model's config.json, or a folder that carries it");
  add("Source", "--model", "NAME", arguments.model.model, "A MaxText model name, such as llama3.1-8b");
  add("Source", "--recipe", "FILE", arguments.model.recipe, "A recipe for a family that is not built in");
  const auto set_memory = [&arguments](const std::string& text) {
    arguments.resources.memory = parse_memory(text);
  };
  command
      .add_option_function<std::string>("--memory", set_memory,
                                        "The budget, such as 512MiB [256MiB a thread]")
      ->type_name("SIZE")
      ->group("Resources");
  add("Resources", "--threads", "N", arguments.resources.threads, "Threads that compute [one a processor]")
      ->check(CLI::Range(1, 1024).description(""));
  add("Resources", "--scratch", "DIR", arguments.resources.scratch, "Where temporary data goes");
  add_output_flags(command, arguments);
  return command;
}

void add_path(CLI::App& command, const char* name, std::string& field, const char* help) {
  command.add_option(name, field, help)->required()->option_text(" ");
}

void add_adapter(CLI::App& command, AdapterOptions& options) {
  const auto add = [&](const char* flag, const char* value, auto& field, const char* text) {
    // An unset shell variable must not give the base unchanged.
    const auto is_given = [](const std::string& given) { return given.empty() ? "its value is empty" : ""; };
    command.add_option(flag, field, text)->type_name(value)->group("Adapter")->check(is_given);
  };
  add("--adapter", "A", options.path, "A PEFT or MaxText adapter to merge into the weights");
  add("--lora-alpha", "X", options.alpha, "The adapter's alpha, where nothing recorded it");
  add("--quantize", "TYPE[:TILE]", options.quantize, "How QLoRA quantised the base, such as nf4:64");
}

void add_convert(CLI::App& app, Arguments& arguments) {
  CLI::App& command =
      add_command(app, "convert", "Convert between Hugging Face, MaxText, Orbax and safetensors", arguments);
  ConvertOptions& options = arguments.convert;
  add_path(command, "SRC", arguments.first, kCheckpointHelp);
  add_path(command, "DST", arguments.second, "A new folder, or one .safetensors file");
  add_choice<Target>(command, "--to", options.to, kTargetNames,
                     "orbax and safetensors keep the tree as it is");
  add_choice<Layout>(command, "--layout", options.layout, kLayoutNames,
                     "How MaxText's layers are stored [as they are; scanned for an import]");
  command.add_option("--dtype", options.dtype, "Round to bfloat16, float16 or float32")->type_name("T");
  command.add_flag("--params-only", options.params_only, "Keep only the weights of a training state");
  command.add_flag("--multimodal", options.multimodal, "Carry the vision tower too");
  add_choice<Compression>(command, "--compress", options.orbax.compression, kCompressionNames,
                          "How Orbax chunks are stored [none]");
  command.add_option("--zarr", options.orbax.zarr, "The zarr version of Orbax output [3]")
      ->check(CLI::IsMember({2, 3}).description(""))
      ->type_name("2|3");
  command.add_flag_callback(
      "--no-ocdbt", [&options] { options.orbax.ocdbt = false; }, "Store each Orbax chunk as a file");
  command.add_flag("--dry-run", options.dry_run, "Check, and state memory and disk needs");
  command.add_flag("--overwrite", options.overwrite, "Replace a checkpoint that is at DST");
  command.add_flag("--resume", options.resume, "Go on with a conversion that was killed");
  command.add_option("--ray", arguments.ray, "Spread the work over a Ray cluster")
      ->type_name("ADDRESS")
      ->group("Resources");
  add_adapter(command, options.adapter);
  command.footer(
      "With no --to, Hugging Face goes to MaxText and MaxText goes to Hugging Face,\n"
      "unless --layout, --params-only or a form of Orbax output keeps it in MaxText's format.");
}

CLI::Option* add_ids(CLI::App& command, std::vector<std::int64_t>& ids, const char* help) {
  const auto set = [&ids](std::string text) {
    std::erase_if(text, [](char c) { return c == '[' || c == ']'; });  // as Python prints a list
    for (const std::string& word : split(text, ',')) {
      const std::optional<std::int64_t> id = parse_index(CLI::detail::trim_copy(word));
      if (!id) throw invalid("--ids takes token ids between commas, and '{}' is none", printable(word));
      ids.push_back(*id);
    }
  };
  return command.add_option_function<std::string>("--ids", set, help)->type_name("1,2,3");
}

void add_verify(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_command(
      app, "verify", "Prove a checkpoint by its logits, and name the first wrong layer", arguments);
  VerifyOptions& options = arguments.verify;
  add_path(command, "CKPT", arguments.first, kCheckpointHelp);
  command.add_option("--logits", options.logits, "A reference: safetensors, or MaxText's golden JSON Lines")
      ->type_name("FILE");
  command.add_option("--against", options.against, "Another checkpoint of the model, run in step")
      ->type_name("CKPT");
  add_ids(command, options.ids, "The tokens for --against [64 fixed ones]");
  command.add_option("--atol", options.atol, "Allow a logit to differ by this much")->type_name("X");
  command.add_option("--max-kl", options.max_kl, "Allow a token this KL divergence")->type_name("X");
  command.add_option("--plot", options.plot, "Draw the error by layer")->type_name("FILE.svg");
  add_adapter(command, options.adapter);
  command.footer("With no limit given, the limits follow the precision of the reference and of the weights.");
}

void add_generate(CLI::App& app, Arguments& arguments) {
  CLI::App& command =
      add_command(app, "generate", "Decode greedily, to see that a checkpoint still speaks", arguments);
  GenerateOptions& options = arguments.generate;
  add_path(command, "CKPT", arguments.first, kCheckpointHelp);
  command.add_option("--prompt", arguments.prompt, "Text to go on from; it needs the Python package")
      ->type_name("TEXT")
      ->excludes(add_ids(command, options.ids, "The prompt as tokens"));
  command.add_option("--max-tokens", options.max_tokens, "The most new tokens [64]")->type_name("N");
  add_adapter(command, options.adapter);
  command.get_option("--memory")
      ->description("The budget, such as 512MiB [what the model needs, up to a quarter of all]");
  command.callback([&arguments] {
    if (!arguments.prompt && arguments.generate.ids.empty()) throw CLI::RequiredError("--prompt or --ids");
  });
}

void add_commands(CLI::App& app, Arguments& arguments) {
  add_convert(app, arguments);

  CLI::App& inspect = add_command(app, "inspect", "List a checkpoint's tensors", arguments);
  add_path(inspect, "CKPT", arguments.first, kCheckpointHelp);
  inspect.add_flag("--digest", arguments.inspect.digest, "Read every tensor and give its SHA-256");

  CLI::App& check =
      add_command(app, "check", "Find damage, NaN and Inf, or why a model will not load", arguments);
  add_path(check, "CKPT", arguments.first, kCheckpointHelp);
  check.add_option("--against", arguments.check.against, "A config, model folder, model name or checkpoint")
      ->type_name("MODEL");
  add_choice<Layout>(check, "--layout", arguments.check.layout, kLayoutNames,
                     "The layout that the model will have");
  check.footer("It reads every byte. With --against it reads only metadata.");

  CLI::App& diff = add_command(app, "diff", "Compare two checkpoints, across formats and layouts", arguments);
  add_path(diff, "A", arguments.first, kCheckpointHelp);
  add_path(diff, "B", arguments.second, "Another");
  diff.add_option("--atol", arguments.diff.atol, "Allow this absolute difference")->type_name("X");
  diff.add_option("--rtol", arguments.diff.rtol, "Allow this share of B's value on top")->type_name("X");
  diff.footer("With no tolerance, dtypes and bits must be the same.");

  add_verify(app, arguments);
  add_generate(app, arguments);

  CLI::App& recipes = *app.add_subcommand("recipes", "List the model families, or print one's recipe");
  recipes.add_option("NAME", arguments.first, "A family, a block or a model name")->option_text(" ");
  add_output_flags(recipes, arguments);
}

Error usage_error(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> parsed = app.get_subcommands();
  const CLI::App& command = parsed.empty() ? app : *parsed.front();
  const std::string help =
      fmt::format("see `tensorferry {}--help`", parsed.empty() ? "" : command.get_name() + " ");
  std::vector<std::string> extras = app.remaining(true);
  std::erase(extras, "--");
  if (extras.empty()) return advise(invalid("{}", printable(error.what())), {}, help);
  std::vector<std::string> known;
  for (const CLI::Option* option : command.get_options()) known.push_back(option->get_name());
  for (const CLI::App* other : command.get_subcommands({})) known.push_back(other->get_name());
  const std::string word = extras.front().substr(0, extras.front().find('='));
  const bool is_name = word.starts_with('-') || parsed.empty();
  return advise(
      invalid("unexpected argument '{}'{}", printable(word), is_name ? ": " + suggest(word, known) : ""), {},
      help);
}

}  // namespace

std::optional<Arguments> parse_arguments(const std::vector<std::string>& words) {
  Arguments arguments;
  CLI::App app("Converts, checks and verifies checkpoints of Hugging Face, MaxText and Orbax.",
               "tensorferry");
  app.set_version_flag("--version", "tensorferry " TENSORFERRY_VERSION);
  app.require_subcommand(1);
  app.get_formatter()->column_width(24);
  add_commands(app, arguments);
  app.footer("Exit status: 0 done or yes, 1 the answer is no, 2 it could not be done.");
  try {
    std::vector<std::string> reversed(words.rbegin(), words.rend());
    app.parse(reversed);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    if (words.empty()) throw invalid("a command is needed\n\n{}", app.help());
    throw usage_error(app, error);
  }
  arguments.command = app.get_subcommands().front()->get_name();
  return arguments;
}

}  // namespace tensorferry::cli
