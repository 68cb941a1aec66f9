#include "recipe/libraries.h"

#include <algorithm>

#include "core/embedded.h"
#include "core/error.h"
#include "core/lists.h"
#include "core/text.h"
#include "recipe/yaml.h"

namespace tensorferry {
namespace {

Library read_library(const Yaml& node) {
  node.allow_only({"title", "marks", "adapter_marks", "tower", "lists", "spellings", "own_factors", "stacks",
                   "item", "root", "box", "joins_modules"});
  const auto word = [&](const char* key) { return node.find(key) != nullptr ? node.at(key).text() : ""; };
  const auto words = [&](const char* key) { return mapped(node.items(key), &Yaml::text); };
  const auto spellings = [&](const char* key) {
    return mapped(node.entries(key), [](const Yaml& entry) {
      return Library::Spelling{entry.key, entry.text()};
    });
  };
  const Yaml* stacks = node.find("stacks");
  return {.name = node.key,
          .title = word("title"),
          .marks = words("marks"),
          .adapter_marks = words("adapter_marks"),
          .tower = words("tower"),
          .lists = words("lists"),
          .spellings = spellings("spellings"),
          .own_factors = spellings("own_factors"),
          .stack_stem = stacks != nullptr ? stacks->at("at").text() : "",
          .layer_stem = stacks != nullptr ? stacks->at("of").text() : "",
          .item = word("item"),
          .root = word("root"),
          .box = word("box"),
          .joins_modules = word("joins_modules") == "true"};
}

}  // namespace

const std::vector<Library>& libraries() {
  static const std::vector<Library> all = [] {
    const Yaml file = parse_yaml(embedded_files().at("libraries.yaml"), "libraries.yaml");
    return mapped(file.entries(), read_library);
  }();
  return all;
}

const Library& library_named(const std::string& name) {
  const auto found = std::ranges::find(libraries(), name, &Library::name);
  if (found != libraries().end()) return *found;
  throw invalid("there is no library named {}; {}", printable(name),
                suggest(name, mapped(libraries(), &Library::name)));
}

}  // namespace tensorferry
