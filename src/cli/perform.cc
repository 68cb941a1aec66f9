#include "cli/perform.h"

#include <fmt/core.h>

#include "core/json.h"
#include "core/stop.h"
#include "ops/convert/convert.h"

namespace tensorferry::cli {
namespace {

GenerateReport speak(const Arguments& arguments, GenerateOptions options) {
  if (arguments.prompt) options.ids = arguments.tokenizer->encode(*arguments.prompt);
  GenerateReport report = generate(arguments.first, options);
  if (arguments.prompt) report.text = arguments.tokenizer->decode(report.ids);
  return report;
}

}  // namespace

Report perform(const Arguments& arguments) {
  const StopScope stop(arguments.resources.cancel);
  const auto completed = [&](auto options) { return cli::completed(options, arguments); };
  if (arguments.command == "convert")
    return convert(locate(arguments.first), locate(arguments.second), completed(arguments.convert),
                   arguments.cluster.get());
  if (arguments.command == "check") return check(arguments.first, completed(arguments.check));
  if (arguments.command == "diff") return diff(arguments.first, arguments.second, completed(arguments.diff));
  if (arguments.command == "verify") return verify(arguments.first, completed(arguments.verify));
  if (arguments.command == "generate") return speak(arguments, completed(arguments.generate));
  return inspect(arguments.first, completed(arguments.inspect));
}

std::string recipes_json(const std::string& name) {
  if (name.empty()) return to_json(list_recipes());
  return fmt::format(R"({{"name":{},"text":{}}})", json_string(name), json_string(recipe_text(name)));
}

}  // namespace tensorferry::cli
