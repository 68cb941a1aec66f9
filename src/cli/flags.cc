#include "cli/flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "core/error.h"
#include "core/lists.h"
#include "core/names.h"
#include "core/text.h"
#include "engine/budget.h"
#include "format/hf/weight_schemes.h"
#include "ops/convert/average.h"
#include "recipe/libraries.h"

namespace tensorferry::cli {
namespace {

// Parses and stores a flag's value. CLI11's own conversions would read the step 010 as 8.
struct Setter {
  std::string name;
  std::string kind;                             // names the type in the error, if `set` returns false
  std::function<bool(const std::string&)> set;  // is never called with an empty string
};

Setter text(const char* name, std::string& field) {
  return {name, "", [&field](const std::string& given) { return !(field = given).empty(); }};
}

template <class Field>
Setter whole(Field& field) {
  return {"N", "a whole number", [&field](const std::string& given) {
            const std::optional<std::int64_t> number = parse_index(given);
            field = number.value_or(0);
            return number.has_value();
          }};
}

Setter step_or_latest(std::optional<std::int64_t>& field) {
  return {"STEP", "a whole number or `latest`", [&field](const std::string& given) {
            field = parse_index(given);
            return field || given == "latest";
          }};
}

Setter step_list(std::string& field) {
  return {"STEPS", "", [&field](const std::string& given) {
            std::ignore = parse_step_list(field = given);
            return true;
          }};
}

Setter real(std::optional<double>& field) {
  return {"X", "a number", [&field](const std::string& given) {
            const char* last = given.data() + given.size();
            const auto [end, error] = std::from_chars(given.data(), last, field.emplace());
            return error == std::errc() && end == last;
          }};
}

// `set` is called with the index of the value in `names`.
Setter choice(const std::vector<std::string>& names, const std::function<void(int)>& set) {
  return {fmt::to_string(fmt::join(names, "|")),
          fmt::format("{} or {}", fmt::join(names.begin(), names.end() - 1, ", "), names.back()),
          [names, set](const std::string& given) {
            const auto found = std::ranges::find(names, given);
            if (found != names.end()) set(static_cast<int>(found - names.begin()));
            return found != names.end();
          }};
}

template <class Enum, class Field, class Names>
Setter enumeration(Field& field, const Names& names) {
  return choice({names.begin(), names.end()},
                [&field](int position) { field = static_cast<Enum>(position); });
}

Setter target(ConvertOptions& options) {
  std::vector<std::string> names(kTargetNames.begin(), kTargetNames.end());
  append(names, mapped(libraries(), &Library::name));
  return choice(names, [&options, names](int position) {
    const bool is_library = position >= std::ssize(kTargetNames);
    options.to = is_library ? Target::kLibrary : static_cast<Target>(position);
    options.library = is_library ? names[position] : "";
  });
}

Setter tokens(std::vector<std::int64_t>& ids) {
  return {"1,2,3", "token ids between commas", [&ids](std::string given) {
            std::erase_if(given, [](char c) { return c == '[' || c == ']'; });  // as Python prints a list
            for (const std::string& word : split(given, ','))
              ids.push_back(parse_index(CLI::detail::trim_copy(word)).value_or(-1));
            return std::ranges::count(ids, -1) == 0;
          }};
}

// Adds arguments to a command, under one heading of its help.
struct Group {
  CLI::App& command;
  const char* heading;

  static void store(const std::string& flag, const Setter& value, const std::string& given) {
    // An unset shell variable must not be mistaken for an omitted flag.
    if (given.empty()) throw invalid("{}: its value is empty", flag);
    if (!value.set(given)) throw invalid("{} takes {}, not '{}'", flag, value.kind, printable(given));
  }

  CLI::Option* add(const std::string& flag, const Setter& value, const char* help) const {
    const auto set = [flag, value](const std::string& given) { store(flag, value, given); };
    return command.add_option_function<std::string>(flag, set, help)->type_name(value.name)->group(heading);
  }

  void add_repeatable(const std::string& flag, const Setter& value, const char* help) const {
    add(flag, value, help)->trigger_on_parse();
  }

  void add(const char* flag, bool& field, const char* help) const {
    command.add_flag(flag, field, help)->group(heading);
  }

  void add_path(const char* name, std::string& field, const char* help) const {
    add(name, text("PATH", field), help)->required();
  }
};

constexpr const char* kCheckpointHelp =
    "A run folder, a step, an item, a model folder or one safetensors file: a path, or a gs://, s3:// or "
    "hf:// URL";

Group add_command(CLI::App& program, const char* name, const char* summary, const char* footer = "") {
  return {*program.add_subcommand(name, summary)->footer(footer), "Flags"};
}

void add_adapter(CLI::App& command, AdapterOptions& options) {
  const Group group{command, "Adapter"};
  group.add("--adapter", text("PATH", options.path), "A LoRA adapter to merge into the weights");
  group.add("--lora-alpha", real(options.alpha), "The adapter's alpha, where nothing recorded it");
  group.add("--quantize", text("int8|int4|nf4|float8_e4m3fn|none", options.quantize),
            "How QLoRA quantised the base, where nothing recorded it. A tile size follows a colon: nf4:64");
}

// A command takes those of the words that it has something to stop at.
void add_allow(const Group& group, Allowances& allow, const std::vector<std::string>& words,
               const char* help) {
  const auto set = [&allow, words](int position) {
    const std::map<std::string, bool*> fields{{"nan", &allow.nan},
                                              {"base", &allow.base},
                                              {"mismatch", &allow.mismatch},
                                              {"inexact", &allow.inexact}};
    *fields.at(words[position]) = true;
  };
  group.add_repeatable("--allow", choice(words, set), help);
}

void add_tokenizer(const Group& group, ModelOptions& model) {
  group.add("--tokenizer", text("DIR", model.tokenizer),
            "A folder whose tokenizer and chat template replace the model's");
}

void add_allow_to_run(const Group& group, Allowances& allow) {
  add_allow(group, allow, {"base", "mismatch", "inexact"},
            "Go on despite another base than the adapter's, tensors that are not the config's, or a run "
            "whose flags its config cannot express");
}

void add_output(CLI::App& command, Arguments& arguments) {
  const Group group{command, "Output"};
  group.add("--json", arguments.json, "Print the result as one JSON object");
  group.add("-q,--quiet", arguments.quiet, "Show no progress and no notes");
}

void add_shared(CLI::App& command, Arguments& arguments) {
  const Group source{command, "Source"};
  source.add("--step", step_or_latest(arguments.selection.step), "The step of a run [latest]");
  source.add("--item", text("ITEM", arguments.selection.item),
             "The item of a step [the one with the weights]");
  source.add("--config", text("PATH", arguments.model.config),
             "The model's config.json, or a folder that carries it");
  source.add("--model", text("NAME", arguments.model.model), "A MaxText model name, as `recipes` lists it");
  source.add("--recipe", text("FILE", arguments.model.recipe), "A recipe for a family that is not built in");

  Resources& resources = arguments.resources;
  const auto set_memory = [&resources](const std::string& given) {
    return (resources.memory = parse_memory(given)) > 0;
  };
  const auto set_threads = [&resources](const std::string& given) {
    const std::int64_t threads = parse_index(given).value_or(0);
    resources.threads = static_cast<int>(threads);
    return threads >= 1 && threads <= 1024;
  };
  const Group machine{command, "Resources"};
  machine.add("--memory", {"SIZE", "", set_memory}, "The budget, such as 512MiB [256MiB a thread]");
  machine.add("--threads", {"N", "a number from 1 to 1024", set_threads},
              "Threads that compute [one a processor]");
  machine.add("--scratch", text("DIR", resources.scratch), "A local folder for temporary data");
  add_output(command, arguments);
}

void add_convert(CLI::App& program, Arguments& arguments) {
  ConvertOptions& options = arguments.convert;
  const Group own = add_command(
      program, "convert", "Convert between Hugging Face, MaxText, Orbax and safetensors",
      "With no --to, Hugging Face goes to MaxText and any other model to Hugging Face. With --layout, "
      "--params-only or another form of Orbax output, MaxText stays MaxText.");
  own.add_path("SRC", arguments.first, kCheckpointHelp);
  own.add_path("DST", arguments.second, "A new folder, or one .safetensors file");
  own.add("--to", target(options), "What to write. orbax and safetensors keep the tree as it is");
  own.add("--layout", enumeration<Layout>(options.layout, kLayoutNames),
          "How MaxText's layers are stored [as they are; scanned for an import]");
  own.add("--dtype", text("bfloat16|float16|float32", options.dtype),
          "Round the floats [nothing is rounded]");
  const auto schemes =
      mapped(weight_schemes(), [](const WeightScheme& each) { return std::string(each.name); });
  own.add("--scheme",
          choice(schemes, [&options, schemes](int position) { options.scheme = schemes[position]; }),
          "Quantize the linear layers of a Hugging Face model");
  own.add("--average", step_list(options.average),
          "Take the mean of a run's weights over the steps STEP,STEP,... or over the newest, as last:N");
  const auto set_vocabulary = [&options](const std::string& given) {
    return (options.vocab_size = parse_index(given).value_or(0)) > 0;
  };
  own.add("--vocab-size", {"N", "a whole number from 1", set_vocabulary},
          "Grow or cut the embedding and the head to N tokens. New rows are the mean of the old");
  own.add("--params-only", options.params_only, "Keep only the weights of a training state");
  own.add("--multimodal", options.multimodal, "Carry the vision tower too");
  own.add("--text-only", options.text_only, "Export the text model alone, with nothing from its original");
  add_allow(
      own, arguments.model.allow, {"nan", "base", "mismatch", "inexact"},
      "Go on despite NaN or Inf, another base than the adapter's, tensors that are not the config's, or a "
      "model that cannot be expressed exactly. It may be repeated");
  const auto add_pattern = [&options](const std::string& pattern) {
    return !options.drop.emplace_back(pattern).empty();
  };
  own.add_repeatable("--drop", {"PATTERN", "", add_pattern},
                     "Leave out these tensors, such as 'v_head.*'. It may be repeated");
  add_tokenizer(own, arguments.model);
  own.add("--dry-run", options.dry_run, "Check, state the memory and disk needed, and stop");
  own.add("--overwrite", options.overwrite, "Replace a checkpoint that is at DST");
  own.add("--resume", options.resume, "Go on with a conversion that was stopped or killed");

  OrbaxOptions& orbax = options.orbax;
  const Group form{own.command, "Orbax output"};
  form.add("--compress", enumeration<Compression>(orbax.compression, kCompressionNames),
           "planes is the smallest for weights [planes in a bucket, else none]");
  form.add("--zarr", choice({"2", "3"}, [&orbax](int position) { orbax.zarr = 2 + position; }),
           "The version of zarr [3]");
  own.command
      .add_flag_callback(
          "--no-ocdbt", [&orbax] { orbax.ocdbt = false; }, "Store each chunk as a file")
      ->group(form.heading);
  // Even with their default values, these flags ask for Orbax output.
  own.command.callback([&arguments, &command = own.command] {
    if (command.count("--compress") + command.count("--zarr") > 0 &&
        !arguments.second.ends_with(".safetensors"))
      arguments.convert.to = arguments.convert.to.value_or(Target::kMaxText);
  });
  add_adapter(own.command, options.adapter);
  add_shared(own.command, arguments);
  Group{own.command, "Resources"}.add("--ray", text("ADDRESS", arguments.ray),
                                      "Spread the work over a Ray cluster. It needs the Python package");
}

void add_inspect(CLI::App& program, Arguments& arguments) {
  const Group own = add_command(program, "inspect", "List a checkpoint's tensors");
  own.add_path("CKPT", arguments.first, kCheckpointHelp);
  own.add("--digest", arguments.inspect.digest, "Read every tensor and give its SHA-256");
  own.add("--stats", arguments.inspect.stats,
          "Read every tensor, and give its rms, largest magnitude, zeros, NaN and Inf, by layer too");
  add_shared(own.command, arguments);
}

void add_steps(CLI::App& program, Arguments& arguments) {
  const Group own = add_command(program, "steps", "List a run's steps, with their items, sizes and times");
  own.add_path("RUN", arguments.first, "The folder that holds the steps: a path, or a gs:// or s3:// URL");
  add_output(own.command, arguments);
}

void add_check(CLI::App& program, Arguments& arguments) {
  const Group own = add_command(program, "check", "Find damage, NaN and Inf, or why a model will not load it",
                                "It reads every byte. With --against it reads only metadata.");
  own.add_path("CKPT", arguments.first, kCheckpointHelp);
  own.add("--against", text("MODEL", arguments.check.against),
          "A config.json, a model folder, a MaxText model name or another checkpoint");
  own.add("--layout", enumeration<Layout>(arguments.check.layout, kLayoutNames),
          "The layout that MODEL will have");
  add_shared(own.command, arguments);
}

void add_diff(CLI::App& program, Arguments& arguments) {
  const Group own = add_command(program, "diff", "Compare two checkpoints, across formats and layouts",
                                "With no tolerance, dtypes and bits must be the same. Where they differ, "
                                "charts show how far each layer is from B's.");
  own.add_path("A", arguments.first, kCheckpointHelp);
  own.add_path("B", arguments.second, "Another");
  own.add("--atol", real(arguments.diff.atol), "Allow this absolute difference");
  own.add("--rtol", real(arguments.diff.rtol), "Allow this share of B's value on top");
  add_shared(own.command, arguments);
}

void add_verify(CLI::App& program, Arguments& arguments) {
  VerifyOptions& options = arguments.verify;
  const Group own =
      add_command(program, "verify", "Prove a checkpoint by its logits, and name the first wrong layer",
                  "It needs --logits or --against. With no limit given, the limits follow the "
                  "precision of the reference and of the weights.");
  own.add_path("CKPT", arguments.first, kCheckpointHelp);
  own.add(
      "--logits", text("FILE", options.logits),
      "A reference: the file that Python's tensorferry.record_logits writes, or MaxText's golden JSON Lines");
  own.add("--against", text("PATH", options.against), "Another checkpoint of the model, run in step");
  own.add("--ids", tokens(options.ids), "The tokens for --against [64 fixed ones]");
  own.add("--atol", real(options.atol), "Allow a logit to differ by this much");
  own.add("--max-kl", real(options.max_kl), "Allow a token this KL divergence");
  own.add("--plot", text("FILE", options.plot), "Draw the error by layer, as SVG");
  add_allow_to_run(own, arguments.model.allow);
  add_adapter(own.command, options.adapter);
  add_shared(own.command, arguments);
}

void add_generate(CLI::App& program, Arguments& arguments) {
  GenerateOptions& options = arguments.generate;
  const Group own =
      add_command(program, "generate", "Decode greedily, to see that a checkpoint still speaks",
                  "It needs --prompt or --ids. Weights that do not fit --memory are read again for "
                  "each token, so its default is larger here than in the other commands.");
  own.add_path("CKPT", arguments.first, kCheckpointHelp);
  CLI::Option* prompt =
      own.command.add_option("--prompt", arguments.prompt, "Text to go on from. It needs the Python package")
          ->type_name("TEXT")
          ->group(own.heading)
          ->excludes(own.add("--ids", tokens(options.ids), "The prompt as tokens"));
  own.command
      .add_flag("--chat", arguments.chat,
                "Put the prompt into the model's chat template, as a user's message")
      ->group(own.heading)
      ->needs(prompt);
  own.add("--max-tokens", whole(options.max_tokens), "The most new tokens [64]");
  add_tokenizer(own, arguments.model);
  add_allow_to_run(own, arguments.model.allow);
  add_adapter(own.command, options.adapter);
  add_shared(own.command, arguments);
  own.command.get_option("--memory")
      ->description(
          "The budget, such as 512MiB [what the model needs, up to a quarter of the machine's memory]");
  own.command.callback([&arguments] {
    if (!arguments.prompt && arguments.generate.ids.empty()) throw CLI::RequiredError("--prompt or --ids");
  });
}

void add_recipes(CLI::App& program, Arguments& arguments) {
  const Group own = add_command(program, "recipes", "List the model families, or print one's recipe");
  own.add("NAME", text("RECIPE", arguments.first),
          "A family, a block that families include, or a model name");
  add_output(own.command, arguments);
}

void add_completions(CLI::App& program, Arguments& arguments) {
  const Group own = add_command(program, "completions", "Print the script that completes commands in a shell",
                                "To load it in bash, in zsh after compinit, and in fish:\n"
                                "  source <(tensorferry completions bash)\n"
                                "  source <(tensorferry completions zsh)\n"
                                "  tensorferry completions fish | source");
  const std::vector<std::string> shells{"bash", "zsh", "fish"};
  const auto set = [&arguments, shells](int position) { arguments.first = shells[position]; };
  own.add("SHELL", choice(shells, set), "bash, zsh or fish")->required();
}

}  // namespace

std::unique_ptr<CLI::App> define_program(Arguments& arguments) {
  auto program = std::make_unique<CLI::App>(
      "Converts, checks and verifies checkpoints of Hugging Face, MaxText and Orbax", "tensorferry");
  program->set_help_flag("-h,--help", "Print this help")->group("Flags");
  program->set_version_flag("--version", "tensorferry " TENSORFERRY_VERSION, "Print the version")
      ->group("Flags");
  program->require_subcommand(1);
  for (const auto add : {add_convert, add_steps, add_inspect, add_check, add_diff, add_verify, add_generate,
                         add_recipes, add_completions})
    add(*program, arguments);
  for (CLI::App* command : program->get_subcommands({})) command->get_help_ptr()->group("Output");
  program->footer(
      "Examples:\n"
      "  tensorferry convert hf-model ckpt\n"
      "  tensorferry convert run/checkpoints served --config hf-model\n"
      "  tensorferry verify ckpt --against hf-model\n"
      "  tensorferry convert --help\n\n"
      "Exit status: 0 done or yes, 1 the answer is no, 2 it could not be done.");
  return program;
}

}  // namespace tensorferry::cli
