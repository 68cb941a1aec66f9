#include <fmt/format.h>

#include "core/error.h"
#include "core/text.h"
#include "format/any/open.h"
#include "ops/check/against.h"

namespace tensorferry {
namespace {

// A folder inside the run would be mistaken for a step or an item, and one in the Hub's cache for a revision.
std::string new_folder(const Checkpoint& checkpoint, std::string_view ending) {
  Location top = checkpoint.location.resolved();
  if (!checkpoint.item.empty()) top = top.parent();
  if (checkpoint.step) top = top.parent();
  const bool beside = top.parent().name() != "snapshots" &&
                      (!top.store->traits().renames || top.is_file() || top.store->replaceable(top.path));
  const std::string stem = fmt::format("{}-{}", beside ? top.path : top.name(), ending);
  std::string name = stem;
  for (int attempt = 2; locate(name).stat(); ++attempt) name = fmt::format("{}-{}", stem, attempt);
  const std::string here = locate(".").resolved().path + "/";
  return name.starts_with(here) ? name.substr(here.size()) : name;
}

// Returns whether `url` opens this item without --step and --item.
bool is_default(const Checkpoint& checkpoint, const std::string& url) {
  return probe([&] { return open_checkpoint(url).location.path == checkpoint.location.path; });
}

std::string word(const std::string& text) {
  return shell_word(printable(text.starts_with('-') ? "./" + text : text));
}

}  // namespace

std::string fix_command(const Checkpoint& checkpoint, const std::string& url, Layout layout, bool params_only,
                        const ModelOptions& model) {
  std::string command = fmt::format("tensorferry convert {} {} --to maxtext --layout {}", word(url),
                                    word(new_folder(checkpoint, name_of(layout))), name_of(layout));
  if (params_only) command += " --params-only";
  const std::string given = locate(url).resolved().path;
  const Location opened = checkpoint.location.resolved();
  if (given != opened.path && !is_default(checkpoint, url)) {
    const Location step = checkpoint.item.empty() ? opened : opened.parent();
    if (checkpoint.step && given != step.path) command += fmt::format(" --step {}", *checkpoint.step);
    if (!checkpoint.item.empty()) command += " --item " + word(checkpoint.item);
  }
  if (!model.config.empty()) command += " --config " + word(model.config);
  if (!model.model.empty()) command += " --model " + word(model.model);
  if (!model.recipe.empty()) command += " --recipe " + word(model.recipe);
  return command;
}

}  // namespace tensorferry
