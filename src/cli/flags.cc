#include "cli/flags.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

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
    "A Hugging Face model folder, a safetensors file, or an Orbax run, step or item. Give a path, or a "
    "gs://, s3:// or hf:// URL";

Group add_command(CLI::App& program, const char* name, const char* summary, const char* footer = "") {
  return {*program.add_subcommand(name, summary)->footer(footer), "Flags"};
}

void add_adapter(CLI::App& command, AdapterOptions& options) {
  const Group group{command, "Adapter"};
  group.add("--adapter", text("PATH", options.path), "Merge this LoRA adapter into the weights");
  group.add("--lora-alpha", real(options.alpha),
            "The adapter's LoRA alpha. Needed only if its checkpoint does not record it");
  group.add("--quantize", text("int8|int4|nf4|float8_e4m3fn|none", options.quantize),
            "How QLoRA quantized the base model. Needed only if the adapter does not record it. Add a tile "
            "size after a colon, as in nf4:64");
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
            "Use the tokenizer and chat template in this folder instead of the model's");
}

void add_allow_to_run(const Group& group, Allowances& allow) {
  add_allow(group, allow, {"base", "mismatch", "inexact"},
            "Continue despite a failed check. base: the adapter was trained on other weights. mismatch: the "
            "tensors do not match the config. inexact: config.json cannot express the flags of the training "
            "run. May be repeated");
}

void add_output(CLI::App& command, Arguments& arguments) {
  const Group group{command, "Output"};
  group.add("--json", arguments.json, "Print the result as one JSON object");
  group.add("-q,--quiet", arguments.quiet, "Hide progress and notes");
}

void add_shared(CLI::App& command, Arguments& arguments) {
  const Group source{command, "Source"};
  source.add("--step", step_or_latest(arguments.selection.step),
             "Which step of a training run to read [default: latest]");
  source.add("--item", text("ITEM", arguments.selection.item),
             "Which item of an Orbax step to read [default: the one with the weights]");
  source.add("--config", text("PATH", arguments.model.config),
             "The model's config.json, or a model folder or checkpoint that contains it");
  source.add("--model", text("NAME", arguments.model.model),
             "A MaxText model name. `tensorferry recipes` lists the names");
  source.add("--recipe", text("FILE", arguments.model.recipe),
             "A YAML file that describes a model family which is not built in");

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
  machine.add("--memory", {"SIZE", "", set_memory},
              "The memory budget, such as 512MiB or 2GB [default: 256MiB per thread]");
  machine.add("--threads", {"N", "a number from 1 to 1024", set_threads},
              "The number of compute threads [default: one per CPU]");
  machine.add("--scratch", text("DIR", resources.scratch), "A local folder for temporary files");
  add_output(command, arguments);
}

void add_convert(CLI::App& program, Arguments& arguments) {
  ConvertOptions& options = arguments.convert;
  const Group own =
      add_command(program, "convert", "Convert between Hugging Face, MaxText, Orbax and safetensors",
                  "Without --to, a Hugging Face model is converted to MaxText, and any other model to "
                  "Hugging Face. A MaxText checkpoint stays in MaxText's format if you pass --layout, "
                  "--params-only, --compress, --zarr or --no-ocdbt.");
  own.add_path("SRC", arguments.first, kCheckpointHelp);
  own.add_path("DST", arguments.second, "Where to write: a new folder, or one .safetensors file");
  own.add(
      "--to", target(options),
      "The output format. orbax and safetensors copy the tree without renaming or rearranging its tensors");
  own.add("--layout", enumeration<Layout>(options.layout, kLayoutNames),
          "Whether MaxText's layers are stacked, as with scan_layers=true [default: the layout of a MaxText "
          "source, otherwise scanned]");
  own.add("--dtype", text("bfloat16|float16|float32", options.dtype),
          "Cast floating-point tensors to this dtype [default: no rounding]");
  const auto schemes =
      mapped(weight_schemes(), [](const WeightScheme& each) { return std::string(each.name); });
  own.add("--scheme",
          choice(schemes, [&options, schemes](int position) { options.scheme = schemes[position]; }),
          "Quantize the linear layers of the Hugging Face output");
  own.add("--average", step_list(options.average),
          "Average a run's weights over the listed steps, as in 100,200, or over its newest N steps, as in "
          "last:4");
  const auto set_vocabulary = [&options](const std::string& given) {
    return (options.vocab_size = parse_index(given).value_or(0)) > 0;
  };
  own.add("--vocab-size", {"N", "a whole number from 1", set_vocabulary},
          "Resize the embedding and the LM head to N tokens. Each new row is the mean of the old rows");
  own.add("--params-only", options.params_only, "Keep only the weights of a training state");
  own.add("--multimodal", options.multimodal, "Convert the vision tower too");
  own.add("--text-only", options.text_only,
          "Export only the text model, and copy no tensors from the original Hugging Face model");
  add_allow(own, arguments.model.allow, {"nan", "base", "mismatch", "inexact"},
            "Continue despite a failed check. nan: the output has NaN or Inf. base: the base model is not "
            "the recorded one. mismatch: the tensors do not match the config. inexact: the output would not "
            "compute exactly the same model. May be repeated");
  const auto add_pattern = [&options](const std::string& pattern) {
    return !options.drop.emplace_back(pattern).empty();
  };
  own.add_repeatable("--drop", {"PATTERN", "", add_pattern},
                     "Leave out the tensors that match this pattern, such as 'v_head.*'. May be repeated");
  add_tokenizer(own, arguments.model);
  own.add("--dry-run", options.dry_run,
          "Check the conversion and print the memory and disk space that it needs, but write nothing");
  own.add("--overwrite", options.overwrite, "Replace an existing checkpoint at DST");
  own.add("--resume", options.resume, "Continue a conversion that was stopped or killed");

  OrbaxOptions& orbax = options.orbax;
  const Group form{own.command, "Orbax output"};
  form.add("--compress", enumeration<Compression>(orbax.compression, kCompressionNames),
           "Lossless compression. planes, which is Blosc with a byte shuffle, makes weights the smallest "
           "[default: planes in a bucket, otherwise none]");
  form.add("--zarr", choice({"2", "3"}, [&orbax](int position) { orbax.zarr = 2 + position; }),
           "The version of the zarr format [default: 3]");
  own.command
      .add_flag_callback(
          "--no-ocdbt", [&orbax] { orbax.ocdbt = false; },
          "Store each chunk as a separate file, and not in an OCDBT database")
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
                                      "Spread the work over this Ray cluster. Needs the Python package");
}

void add_inspect(CLI::App& program, Arguments& arguments) {
  const Group own = add_command(program, "inspect", "List a checkpoint's tensors");
  own.add_path("CKPT", arguments.first, kCheckpointHelp);
  own.add("--digest", arguments.inspect.digest, "Read every tensor, and print its SHA-256");
  own.add("--stats", arguments.inspect.stats,
          "Read every tensor, and print its RMS, its largest magnitude and its counts of zeros, NaN and Inf, "
          "also for each layer");
  add_shared(own.command, arguments);
}

void add_steps(CLI::App& program, Arguments& arguments) {
  const Group own = add_command(program, "steps", "List a run's steps, with their items, sizes and times");
  own.add_path("RUN", arguments.first, "The folder that holds the steps: a path, or a gs:// or s3:// URL");
  add_output(own.command, arguments);
}

void add_check(CLI::App& program, Arguments& arguments) {
  const Group own =
      add_command(program, "check", "Find damage, NaN and Inf, or explain why a checkpoint does not load",
                  "Without --against, check reads every byte. With it, check reads only metadata.");
  own.add_path("CKPT", arguments.first, kCheckpointHelp);
  own.add("--against", text("MODEL", arguments.check.against),
          "Check that the checkpoint loads as this model: a config.json, a model folder, a MaxText model "
          "name or another checkpoint");
  own.add("--layout", enumeration<Layout>(arguments.check.layout, kLayoutNames),
          "The layer layout that MODEL expects");
  add_shared(own.command, arguments);
}

void add_diff(CLI::App& program, Arguments& arguments) {
  const Group own = add_command(program, "diff", "Compare two checkpoints, across formats and layouts",
                                "Without --atol or --rtol, dtypes and bits must be identical. If values "
                                "differ, charts show how far each layer of A is from that of B.");
  own.add_path("A", arguments.first, kCheckpointHelp);
  own.add_path("B", arguments.second, "The checkpoint to compare it with");
  own.add("--atol", real(arguments.diff.atol), "The absolute tolerance");
  own.add("--rtol", real(arguments.diff.rtol),
          "The relative tolerance, as a fraction of B's value. It is added to --atol");
  add_shared(own.command, arguments);
}

void add_verify(CLI::App& program, Arguments& arguments) {
  VerifyOptions& options = arguments.verify;
  const Group own = add_command(
      program, "verify", "Compare a checkpoint's logits with a reference, and name the first wrong layer",
      "Pass either --logits or --against. Without --atol or --max-kl, the tolerances depend on the precision "
      "of the reference and of the weights.");
  own.add_path("CKPT", arguments.first, kCheckpointHelp);
  own.add("--logits", text("FILE", options.logits),
          "Compare with recorded logits: a file from `tensorferry.record_logits` in Python, or MaxText's "
          "golden logits in JSON Lines");
  own.add("--against", text("PATH", options.against),
          "Compare with another checkpoint of the same model, layer by layer");
  own.add("--ids", tokens(options.ids), "The input token ids for --against [default: 64 fixed ids]");
  own.add("--atol", real(options.atol), "The largest allowed difference in any logit");
  own.add("--max-kl", real(options.max_kl), "The largest allowed KL divergence at any token");
  own.add("--plot", text("FILE", options.plot), "Write a chart of the error in each layer to this SVG file");
  add_allow_to_run(own, arguments.model.allow);
  add_adapter(own.command, options.adapter);
  add_shared(own.command, arguments);
}

void add_generate(CLI::App& program, Arguments& arguments) {
  GenerateOptions& options = arguments.generate;
  const Group own = add_command(
      program, "generate", "Generate text on the CPU, as a quick test of a checkpoint",
      "Pass either --prompt or --ids. Decoding is greedy. Weights that do not fit in --memory are read again "
      "for each token, so the default budget is larger than in the other commands.");
  own.add_path("CKPT", arguments.first, kCheckpointHelp);
  CLI::Option* prompt =
      own.command.add_option("--prompt", arguments.prompt, "The text to continue. Needs the Python package")
          ->type_name("TEXT")
          ->group(own.heading)
          ->excludes(own.add("--ids", tokens(options.ids), "The prompt as token ids"));
  own.command
      .add_flag("--chat", arguments.chat,
                "Put the prompt into the model's chat template, as a user's message")
      ->group(own.heading)
      ->needs(prompt);
  own.add("--max-tokens", whole(options.max_tokens),
          "The largest number of tokens to generate [default: 64]");
  add_tokenizer(own, arguments.model);
  add_allow_to_run(own, arguments.model.allow);
  add_adapter(own.command, options.adapter);
  add_shared(own.command, arguments);
  own.command.get_option("--memory")
      ->description(
          "The memory budget, such as 512MiB or 2GB [default: what the model needs, up to a quarter of the "
          "machine's memory]");
  own.command.callback([&arguments] {
    if (!arguments.prompt && arguments.generate.ids.empty()) throw CLI::RequiredError("--prompt or --ids");
  });
}

void add_recipes(CLI::App& program, Arguments& arguments) {
  const Group own = add_command(program, "recipes", "List the model families, or print the recipe of one");
  own.add("NAME", text("RECIPE", arguments.first),
          "The recipe to print: a family, a model name, or a shared block such as blocks/attention");
  add_output(own.command, arguments);
}

void add_completions(CLI::App& program, Arguments& arguments) {
  const Group own = add_command(program, "completions", "Print a tab-completion script for a shell",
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
      "Convert, check and verify Hugging Face, MaxText and Orbax checkpoints", "tensorferry");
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
      "Exit status: 0 on success, 1 if check, diff or verify finds a problem, 2 on an error.");
  return program;
}

}  // namespace tensorferry::cli
