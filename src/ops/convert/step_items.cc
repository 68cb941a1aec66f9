#include <nlohmann/json.hpp>

#include "core/json.h"
#include "core/text.h"
#include "format/orbax/reader.h"
#include "format/orbax/tree_metadata.h"
#include "lora/settings.h"
#include "ops/convert/translate.h"
#include "train/save.h"

namespace tensorferry {
namespace {

std::vector<orbax::Item> other_items_of(const Checkpoint& source) {
  if (source.item.empty()) return {};
  std::vector<orbax::Item> items = orbax::list_items(source.step_folder);
  std::erase_if(items, [&](const orbax::Item& item) { return item.name == source.item; });
  return items;
}

// The handlers of single arrays and random keys also store a tree, but read only the form that they wrote.
bool has_tree_handler(const Checkpoint& source, const std::string& item) {
  const auto handler = source.step_content.handlers.find(item);
  if (handler == source.step_content.handlers.end()) return true;
  return handler->second.find("PyTree") != std::string::npos ||
         handler->second.find("Standard") != std::string::npos;
}

void convert_item(const Checkpoint& source, const std::string& item, const ConvertOptions& options,
                  Converted& out) try {
  Checkpoint other = orbax::open_other_item(source, item);
  // The optimizer state's layers are arranged like the model's, which the model's config describes.
  other.files = source.files;
  other.step_content = source.step_content;
  const ConvertOptions own{.to = Target::kOrbax,
                           .layout = layout_of(other.tree) ? options.layout : std::nullopt,
                           .dtype = options.dtype,
                           .model = options.model};
  Converted converted = translate(std::move(other), own);
  for (const LeftOut& leaf : converted.left_out)
    out.left_out.push_back({item + "/" + leaf.name, leaf.reason});
  out.other_trees.push_back({item, std::move(converted.tree), std::move(converted.provenance)});
} catch (const Error& error) {
  if (error.kind() != Error::Kind::kInvalid) throw;
  throw advise(about("the item " + printable(item), error), {},
               fmt::format("convert one tree alone with --item {}", shell_word(printable(source.item))));
}

void copy_item(const Checkpoint& source, const std::string& item, Converted& out) {
  const std::string step = source.step_folder.resolved().path + "/";
  const bool lists_all = source.step_files.contains(orbax::kStepFile);
  for (const Entry& entry : (source.step_folder / item).list_files()) {
    const std::string name = item + "/" + entry.name;
    const Location file = source.step_folder / name;
    if (entry.name == kCommitMarker) continue;
    if (const auto recorded = source.step_files.find(name); recorded != source.step_files.end()) {
      out.item_files.insert(*recorded);
    } else if (lists_all ||
               (!source.step_content.handlers.contains(item) && !orbax::is_handler_file(entry.name) &&
                !orbax::is_item(source.step_folder / item))) {
      out.left_out.push_back({name, "not written with the step"});
    } else if (entry.is_folder || !file.resolved().path.starts_with(step)) {
      out.left_out.push_back({name, "a link to a folder, or out of the step"});
    } else {
      out.item_files.emplace(name, file);
    }
  }
}

// The layout and the adapter's settings follow the output, so they are not the user's own.
void name_metadata(const Checkpoint& source, Converted& out) {
  const nlohmann::json fields = parse_json(source.step_content.metadata, "the metadata");
  for (const auto& [key, value] : fields.items()) {
    if (key != "scan_layers" && key != lora::kRecord && !value.is_null())
      out.left_out.push_back({"custom_metadata/" + key, "the step's metadata, which --to orbax keeps"});
  }
}

}  // namespace

Converted translate_step(Checkpoint source, const ConvertOptions& options, const Checkpoint* adapter) {
  Tree tree = std::exchange(source.tree, {});
  const Checkpoint rest = source;
  source.tree = std::move(tree);
  Converted out = translate(std::move(source), options, adapter);
  for (const char* local_only : {kRunFolder, kIsDue, kRetention, orbax::kStepName, kSaveId})
    out.provenance.erase(local_only);

  const bool to_orbax = out.to == Target::kOrbax;
  if (to_orbax) {
    out.step = {.metadata = rest.step_content.metadata, .handlers = rest.step_content.handlers};
  } else {
    name_metadata(rest, out);
  }
  // An iterator file that is lost would not be found among the files to copy.
  if (rest.is_whole_step && keeps_step(options)) std::ignore = orbax::read_iterators(rest);
  for (const orbax::Item& item : other_items_of(rest)) {
    if (!rest.is_whole_step || !keeps_step(options)) {
      out.left_out.push_back({item.name, "another item of the step (--to orbax copies every item)"});
    } else if (item.is_tree && has_tree_handler(rest, item.name)) {
      convert_item(rest, item.name, options, out);
    } else {
      copy_item(rest, item.name, out);
    }
  }
  if (!out.other_trees.empty() || !out.item_files.empty()) out.item = rest.item;
  return out;
}

}  // namespace tensorferry
