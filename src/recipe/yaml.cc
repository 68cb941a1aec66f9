#include "recipe/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <map>
#include <set>
#include <sstream>
#include <utility>

#include "core/error.h"
#include "core/model_limits.h"
#include "core/text.h"

namespace tensorferry {
namespace {

// YAML::Node shares the target of an alias, and YAML::LoadAll() never returns on some inputs. So this builds
// the tree from parser events, and enforces the limits as it goes.
class DocumentBuilder final : public YAML::EventHandler {
 public:
  explicit DocumentBuilder(const std::string& file) : file_(file), open_(1) {}

  [[nodiscard]] std::vector<Yaml>& documents() { return open_.front().node.children; }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override { anchors_.clear(); }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { OnScalar(mark, "", anchor, "null"); }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    open(mark, tag == "!" ? Yaml::Kind::kQuoted : Yaml::Kind::kPlain, anchor, text);
    close();
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const Yaml alias = node_at(mark);
    if (!anchors_.contains(anchor)) throw alias.error("this alias is inside what it stands for");
    count(anchors_.at(anchor), std::ssize(open_), alias);
    open_.back().node.children.push_back(anchors_.at(anchor));
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(mark, Yaml::Kind::kList, anchor);
  }
  void OnSequenceEnd() override { close(); }

  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(mark, Yaml::Kind::kMap, anchor);
  }

  // The children alternate between keys and values, which this pairs up.
  void OnMapEnd() override {
    std::vector<Yaml>& entries = open_.back().node.children;
    std::vector<Yaml> turns = std::exchange(entries, {});
    std::set<std::string_view> keys;
    for (std::size_t i = 0; i + 1 < turns.size(); i += 2) {
      const Yaml& key = turns[i];
      if (key.kind >= Yaml::Kind::kList)
        throw key.error("a key must be a word; put quotes around text with braces");
      if (key.scalar == "<<") throw key.error("`<<` merges nothing here; use `like` or `include`");
      if (!keys.insert(key.scalar).second)
        throw key.error(fmt::format("`{}` is given twice", printable(key.scalar)));
      Yaml& entry = entries.emplace_back(std::move(turns[i + 1]));
      entry.where = key.where;
      entry.key = key.scalar;
    }
    close();
  }

 private:
  struct Unclosed {
    Yaml node;
    YAML::anchor_t anchor = YAML::NullAnchor;
  };

  [[nodiscard]] Yaml node_at(const YAML::Mark& mark) const {
    return {.where = fmt::format("{}:{}", file_, std::max(mark.line, 0) + 1)};
  }

  void open(const YAML::Mark& mark, Yaml::Kind kind, YAML::anchor_t anchor, const std::string& text = "") {
    Yaml node = node_at(mark);
    node.kind = kind;
    node.scalar = text;
    count(node, std::ssize(open_), node);
    open_.push_back({std::move(node), anchor});
  }

  void close() {
    Unclosed last = std::move(open_.back());
    open_.pop_back();
    if (last.anchor != YAML::NullAnchor) anchors_[last.anchor] = last.node;
    open_.back().node.children.push_back(std::move(last.node));
  }

  void count(const Yaml& node, std::int64_t depth, const Yaml& place) {
    require_at_most(depth, kMaxRecipeNesting, "levels of nesting", place.where);
    require_at_most(++entries_, kMaxRecipeEntries, "entries", place.where);
    require_at_most(bytes_ += std::ssize(node.key) + std::ssize(node.scalar), kMaxRecipeBytes, "bytes",
                    place.where);
    for (const Yaml& child : node.children) count(child, depth + 1, place);
  }

  const std::string& file_;
  std::vector<Unclosed> open_;  // the first holds the documents
  std::map<YAML::anchor_t, Yaml> anchors_;
  std::int64_t entries_ = 0;
  std::int64_t bytes_ = 0;
};

}  // namespace

Error Yaml::error(std::string_view message) const { return invalid("{}: {}", where, message); }

const std::string& Yaml::text() const {
  if (kind == Kind::kList) throw error("expected one value, not a list");
  if (kind == Kind::kMap)
    throw error("expected one value, not keys; quote text that starts with { or holds :");
  return scalar;
}

std::span<const Yaml> Yaml::items() const {
  if (kind == Kind::kMap) throw error("expected a list, whose items start with `- `");
  return kind == Kind::kList ? std::span(children) : std::span(this, 1);
}

std::span<const Yaml> Yaml::entries() const {
  if (kind != Kind::kMap) throw error("expected lines of `key: value`");
  return children;
}

void Yaml::allow_only(std::initializer_list<std::string_view> keys) const {
  for (const Yaml& entry : entries()) {
    if (std::ranges::count(keys, entry.key) > 0) continue;
    const std::vector<std::string> known(keys.begin(), keys.end());
    throw entry.error(fmt::format("unknown key `{}`; {}", printable(entry.key), suggest(entry.key, known)));
  }
}

const Yaml* Yaml::find(std::string_view name) const {
  const auto found = std::ranges::find(entries(), name, &Yaml::key);
  return found == entries().end() ? nullptr : &*found;
}

const Yaml& Yaml::at(std::string_view name) const {
  if (const Yaml* found = find(name)) return *found;
  throw error(fmt::format("`{}` is missing", name));
}

std::span<const Yaml> Yaml::items(std::string_view name) const {
  const Yaml* found = find(name);
  return found != nullptr ? found->items() : std::span<const Yaml>();
}

std::span<const Yaml> Yaml::entries(std::string_view name) const {
  const Yaml* found = find(name);
  return found != nullptr ? found->entries() : std::span<const Yaml>();
}

void require_at_most(std::int64_t count, std::int64_t limit, std::string_view what,
                     const std::string& where) {
  if (count > limit) throw invalid("{}: a recipe may have at most {} {}", where, limit, what);
}

Yaml parse_yaml(std::string_view text, const std::string& file) {
  require_at_most(std::ssize(text), kMaxRecipeBytes, "bytes", file);
  // Text that is copied from a web page has no-break spaces, which look like any other.
  std::istringstream stream{boost::replace_all_copy(std::string(text), "\u00a0", " ")};
  DocumentBuilder builder(file);
  try {
    YAML::Parser parser(stream);
    while (builder.documents().size() < 3 && parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& error) {
    throw advise(invalid("{}:{}: this is not YAML: {}", file, error.mark.line + 1, printable(error.msg)),
                 text.find("\n\t") != std::string_view::npos
                     ? "it is indented with tabs, and YAML takes only spaces"
                     : "");
  }
  std::vector<Yaml>& documents = builder.documents();
  if (documents.empty()) throw invalid("{}:1: the file is empty", file);
  // A trailing `---` starts an empty document.
  if (documents.size() > 2 || (documents.size() == 2 && documents[1].scalar != "null"))
    throw documents[1].error("a second document starts here");
  return std::move(documents[0]);
}

}  // namespace tensorferry
