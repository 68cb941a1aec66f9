#include "weights/vocabulary.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/memory_source.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "engine/run.h"
#include "engine/slab_sink.h"
#include "format/hf/token_ids.h"
#include "kernel/sums.h"
#include "recipe/catalog.h"
#include "view/gather.h"
#include "view/mean.h"
#include "view/views.h"
#include "weights/constants.h"
#include "weights/drop.h"

namespace tensorferry {
namespace {

// Recipes give this name to the axis that has an entry for each token.
constexpr const char* kVocabularyAxis = "vocab";
constexpr const char* kVocabularyField = "vocab_size";

// Adds up the rows of one matrix. It takes them in their order, so the sums do not depend on the threads.
class RowSumSink final : public SlabSink {
 public:
  explicit RowSumSink(const Tensor& matrix) : SlabSink({matrix}, 1), sums_(matrix.shape()[1]) {}

  [[nodiscard]] int writers() const override { return 1; }
  [[nodiscard]] bool is_ordered() const override { return true; }
  [[nodiscard]] std::vector<double>& sums() { return sums_; }

  void write(std::int64_t number, Bytes bytes) override {
    const Box box = unit(number).segments.front().box;
    const DType dtype = tensors().front().dtype();
    for (std::int64_t row = 0; row < box.shape[0]; ++row)
      add_values({&bytes[row * box.shape[1] * size_of(dtype)], dtype},
                 std::span(sums_).subspan(box.origin[1], box.shape[1]));
  }

 private:
  std::vector<double> sums_;
};

// An array whose entries along the first axis all equal one row.
class RepeatedRow final : public Source {
 public:
  RepeatedRow(DType dtype, const Shape& shape, const std::vector<double>& row)
      : Source({}, dtype, one_cell(shape), Access::kRandom), row_(row.size() * size_of(dtype)) {
    mean_values({{{std::as_bytes(std::span(row)).data(), DType::kFloat64}}}, std::ssize(row), dtype,
                row_.data());
  }

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t /*chunk*/) const override {
    return repeat_reader(row_);
  }

 private:
  std::vector<std::byte> row_;
};

// Returns `count` rows, each the mean of those of `table`.
Tensor mean_rows(const Tensor& table, std::int64_t count, const ConvertOptions& options) {
  const std::int64_t rows = table.shape()[0];
  Shape shape = table.shape();
  shape[0] = count;
  checked_bytes(DType::kFloat64, shape);
  RowSumSink sink(reshape(table, {rows, volume(table.shape()) / rows}));
  Resources resources = options.resources;
  resources.progress = {};
  if (!options.dry_run) run(sink, make_plan(sink, resources), resources);
  for (double& sum : sink.sums()) sum /= static_cast<double>(rows);
  const auto rows_as = [&](DType dtype) {
    return stored(std::make_shared<RepeatedRow>(dtype, shape, sink.sums()));
  };
  // With no --dtype, the new rows are values of the table's dtype under every naming, as the old ones are.
  return options.dtype.empty() || table.dtype() >= DType::kFloat32
             ? rows_as(table.dtype())
             : rounded_late(rows_as(table.dtype()), rows_as(DType::kFloat32));
}

Tensor with_axis_first(const Tensor& tensor, int axis) {
  std::vector<int> order(tensor.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.front(), order[axis]);
  return transpose(tensor, order);
}

// A weight with an entry for each token.
struct TokenTable {
  std::string name;
  Tensor tensor;
  int axis;
  std::int64_t tokens;          // the entries after these are padding
  bool holds_integers = false;  // even if they are stored as floats
};

Tensor resized_table(const TokenTable& table, const ConvertOptions& options) {
  const std::int64_t wanted = options.vocab_size;
  Tensor kept = slice(table.tensor, table.axis, 0, std::min(table.tokens, wanted));
  if (wanted <= table.tokens) return kept;
  if (!is_wide_float(kept.dtype()) || table.holds_integers)
    throw invalid("{} holds whole numbers or codes, which have no mean to give new tokens",
                  printable(table.name));
  const Tensor added = mean_rows(with_axis_first(kept, table.axis), wanted - table.tokens, options);
  return concat({{kept, with_axis_first(added, table.axis)}}, table.axis);
}

void add_tables(const ModelWeights& weights, const Mapping& mapping, std::vector<TokenTable>& tables) {
  const auto expect = weights.naming == Naming::kHuggingFace ? expected_hf : expected_maxtext;
  Mapping plain = mapping;
  plain.padded = 0;
  Mapping larger = plain;
  ++larger.sizes.at(kVocabularyAxis);
  const Tree stored = expect({&mapping, 1}, DType::kFloat32);
  const Tree before = expect({&plain, 1}, DType::kFloat32);
  const Tree after = expect({&larger, 1}, DType::kFloat32);
  for (std::size_t i = 0; i < stored.size(); ++i) {
    const std::string name = join(stored[i].path);
    const auto found = weights.model.tensors().find(name);
    const Shape& shape = before[i].tensor.shape();
    const auto axis = std::ranges::mismatch(shape, after[i].tensor.shape()).in1 - shape.begin();
    if (found == weights.model.tensors().end() || axis == std::ssize(shape)) continue;
    if (found->second.shape() != stored[i].tensor.shape())
      throw about("its tensors are not those of its config", weights.misfit());
    if (shape[axis] != mapping.sizes.at(kVocabularyAxis))
      throw invalid("{} joins the vocabulary with another axis, and cannot be resized", printable(name));
    tables.push_back({name, found->second, static_cast<int>(axis),
                      std::min(shape[axis], found->second.shape()[axis]),
                      mapping.rule->integers.has_value()});
  }
}

// Beside the recipe's weights, a Hugging Face model may hold copies of them, and parts that the recipe leaves
// out.
std::vector<TokenTable> token_tables(const ModelWeights& weights) {
  std::vector<TokenTable> tables;
  for (const Mapping& mapping : weights.mappings) {
    if (mapping.sizes.contains(kVocabularyAxis)) add_tables(weights, mapping, tables);
  }
  if (tables.empty()) throw invalid("it has no embedding for --vocab-size to resize");
  const std::int64_t tokens = tables.front().tokens;
  std::set<std::string> copies;
  for (const BoundRecipe::Duplicate& copy : weights.model.duplicates()) {
    if (std::ranges::count(tables, copy.original, &TokenTable::name) > 0) copies.insert(copy.name);
  }
  for (const std::size_t i : weights.fit.surplus) {
    const auto& [path, tensor, kind, text] = weights.found.tree[i];
    if (tensor && tensor.rank() > 0 && tensor.shape()[0] == tokens &&
        (copies.contains(join(path)) || is_known("token_tables", join(path))))
      tables.push_back({join(path), tensor, 0, tokens});
  }
  return tables;
}

// A model may derive the hashes of its n-grams from the size of its vocabulary.
void require_same_constants(const BoundRecipe& before, const BoundRecipe& after) {
  const Tree old = constants_of(before);
  const Tree now = constants_of(after);
  for (std::size_t i = 0; i < old.size(); ++i) {
    if (i < now.size() && read_tensor(old[i].tensor) == read_tensor(now[i].tensor)) continue;
    throw invalid("{} follows from the size of the vocabulary, so another size would give another model",
                  printable(old[i].path));
  }
}

// Returns the config in which every table has `tokens` entries. Further fields change only if that needs
// them.
Value resized_config(const ModelWeights& weights, Value config, std::int64_t tokens) {
  BoundRecipe model = weights.model;
  const auto is_resized = [&](const Mapping& mapping) {
    return !mapping.sizes.contains(kVocabularyAxis) || mapping.sizes.at(kVocabularyAxis) == tokens;
  };
  // Some models with towers repeat the text model's size at the top.
  if (config[kVocabularyField].integer()) config = config.merged(Value::Map{{kVocabularyField, tokens}});
  for (const Value& field : known("vocabulary_fields")) {
    model.set_config(with_text_fields(model.config(), {{field.plain(), tokens}}));
    config = with_text_fields(config, {{field.plain(), tokens}});
    if (!std::ranges::all_of(model.mappings(), is_resized)) continue;
    require_same_constants(weights.model, model);
    return config;
  }
  throw invalid("the recipe {} takes the size of a vocabulary from another field than vocab_size",
                printable(model.recipe().name));
}

void require_special_tokens(const Value& config, std::int64_t before, std::int64_t tokens) {
  for (const Value& part :
       {config, config["text_config"], config["thinker_config"], text_fields(config, {})}) {
    for (const auto& [field, value] : part.map()) {
      if (!field.ends_with("_token_id") && !field.ends_with("_token_index")) continue;
      const Value ids = value.integer() ? Value::List{value} : value;
      for (const Value& id : ids.list()) {
        if (id.integer() >= tokens && id.integer() < before)
          throw invalid("--vocab-size {} would cut off token {}, the config's {}", tokens, id.plain(),
                        printable(field));
      }
    }
  }
}

// Returns nullopt if neither the config nor the defaults of its family have a size.
std::optional<std::int64_t> vocabulary_size(const Converted& model) {
  if (!model.config && !model.files.contains(kConfigFile)) return std::nullopt;
  const Value config =
      model.config ? parse_config(*model.config, kConfigFile) : load_config(model.files.at(kConfigFile));
  if (const auto stated = text_fields(config, {})[kVocabularyField].integer()) return stated;
  return Value(recipe_of_type(config["model_type"].plain())->defaults)[kVocabularyField].integer();
}

}  // namespace

Findings resize_vocabulary(Checkpoint& source, std::optional<std::string>& config,
                           const ConvertOptions& options) {
  const std::int64_t tokens = options.vocab_size;
  if (tokens < 1 || tokens > kMaxAxisSize)
    throw invalid("--vocab-size is from 1 to {}, not {}", kMaxAxisSize, tokens);
  const ResolvedModel resolved = require_model(source, options.model, Prefer::kCarried, config);
  const auto weights = load_weights(
      source, resolved,
      {.edits_config = true, .keeps_all = true, .measures = true, .resources = options.resources});
  const std::vector<TokenTable> tables = token_tables(*weights);
  const std::int64_t before = tables.front().tokens;
  require_special_tokens(resolved.model.config(), before, tokens);
  config = config_text(resized_config(*weights, resolved.model.config(), tokens));

  Findings out{.left_out =
                   leave_out_optimizer(source.tree, "optimizer state, which is of the old vocabulary")};
  for (const TokenTable& table : tables) {
    // Loading renames the leaves, and keeps their tensors.
    const auto leaf = std::ranges::find_if(source.tree, [&](const Leaf& each) {
      return each.tensor && &each.tensor.node() == &table.tensor.node();
    });
    if (leaf == source.tree.end()) {
      throw advise(
          invalid("{} is quantized or stacked, and cannot be resized as it is", printable(table.name)), {},
          "convert it with --to hf --dtype bfloat16 first");
    }
    leaf->tensor = resized_table(table, options);
    if (const std::int64_t rows = table.tensor.shape()[table.axis], kept = std::min(table.tokens, tokens);
        kept < rows) {
      out.left_out.push_back(
          {fmt::format("{}[{}{}:{}]", table.name, table.axis > 0 ? "..., " : "", kept, rows),
           fmt::format("past the {} that stay", counted(kept, "token"))});
    }
  }
  out.notes.push_back(fmt::format("the vocabulary had {} and has {}{}", counted(before, "token"), tokens,
                                  tokens > before ? "; each new row is the mean of the old" : ""));
  // The original weights no longer fit the config, so what was measured against them is recorded.
  const BoundRecipe& model = weights->model;
  if (weights->naming == Naming::kMaxText && !model.hidden_choices().empty() && model.open_choices().empty())
    source.provenance.merge(
        ConversionRecord{.family = model.recipe().name, .choices = model.hidden_choices()}.write());
  source.provenance.erase("origin");
  return out;
}

std::vector<std::string> check_tokenizer(const Converted& model, const ConvertOptions& options) {
  const bool is_copy = (model.to == Target::kOrbax || model.to == Target::kSafetensors) &&
                       options.vocab_size == 0 && options.model.tokenizer.empty();
  if (is_copy || model.is_adapter || model.to == Target::kPeft) return {};
  const std::optional<std::int64_t> rows = probe([&] { return vocabulary_size(model); });
  if (!rows) return {};
  TokenIds ids = probe([&] { return token_ids_of(model.files); });
  std::erase_if(ids.added, [&](const auto& token) {
    return token.first < *rows || is_known("tokens_without_rows", token.second);
  });
  const std::int64_t needed = std::max(ids.ordinary, ids.added.empty() ? 0 : ids.added.rbegin()->first + 1);
  if (needed <= *rows) return {};
  const Error error = invalid(
      "the tokenizer has {}, and the embedding only {}{}", counted(needed, "token"), counted(*rows, "row"),
      ids.added.empty() ? "" : ": there is none for " + printable(ids.added.rbegin()->second));
  const auto is_padding = [](const auto& token) { return is_known("padding_tokens", token.second); };
  const bool came_so = ids.ordinary <= *rows && std::ranges::all_of(ids.added, is_padding) &&
                       options.vocab_size == 0 && options.model.tokenizer.empty() &&
                       options.adapter.path.empty();
  if (came_so || options.model.allow.mismatch)
    return {fmt::format("{}. --vocab-size {} adds the rows", error.problem(), needed)};
  throw advise(
      with_kind(Error::Kind::kMismatch, error), {},
      fmt::format("give --vocab-size {} or more, or the model's own tokenizer; or add --allow mismatch",
                  needed));
}

}  // namespace tensorferry
