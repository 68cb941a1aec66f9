#include "cli/perform.h"

#include <fmt/format.h>

#include "core/json.h"
#include "ops/convert/convert.h"
#include "ops/generate.h"
#include "store/any/locate.h"

namespace tensorferry::cli {
namespace {

Generation generate_text(const Arguments& arguments, const GenerateOptions& options) {
  if (!arguments.prompt) return {generate(arguments.first, options)};
  const auto tokenize = [&, &prompt = *arguments.prompt](const Location& checkpoint,
                                                         const ModelFiles& files) {
    arguments.tokenizer->load(checkpoint, files);
    return arguments.tokenizer->encode(prompt);
  };
  Generation generation{generate(arguments.first, options, tokenize)};
  generation.text = arguments.tokenizer->decode(generation.ids);
  return generation;
}

std::string to_json(const Generation& generation) {
  return to_json(static_cast<const GenerateReport&>(generation))
      .insert(1, fmt::format(R"("text":{},)", generation.text ? json_string(*generation.text) : "null"));
}

std::string to_json(const RecipeText& recipe) {
  return fmt::format(R"({{"name":{},"text":{}}})", json_string(recipe.name), json_string(recipe.text));
}

}  // namespace

Report perform(const Arguments& arguments) {
  const auto completed = [&](auto options) { return cli::completed(options, arguments); };
  if (arguments.command == "convert")
    return convert(locate(arguments.first), locate(arguments.second), completed(arguments.convert),
                   arguments.cluster.get());
  if (arguments.command == "check") return check(arguments.first, completed(arguments.check));
  if (arguments.command == "diff") return diff(arguments.first, arguments.second, completed(arguments.diff));
  if (arguments.command == "verify") return verify(arguments.first, completed(arguments.verify));
  if (arguments.command == "generate") return generate_text(arguments, completed(arguments.generate));
  if (arguments.command == "inspect") return inspect(arguments.first, completed(arguments.inspect));
  if (arguments.command == "steps") return steps(arguments.first, arguments.resources);
  if (arguments.first.empty()) return list_recipes();
  return RecipeText{arguments.first, recipe_text(arguments.first)};
}

std::string json_of(const Report& report) {
  return std::visit([](const auto& kind) { return to_json(kind); }, report);
}

}  // namespace tensorferry::cli
