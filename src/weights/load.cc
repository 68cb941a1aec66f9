#include "weights/load.h"

#include <cstring>

#include "core/error.h"
#include "core/text.h"
#include "format/hf/config.h"
#include "format/hf/quantized.h"
#include "match/match.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

struct CopyNames {
  std::string name;
  std::string original;
  std::string advice;
};

std::vector<CopyNames> copies_of(BoundRecipe& model) {
  std::vector<CopyNames> copies;
  const auto text = [&](const Expression& expression) { return model.scope().text(expression); };
  for (const Copy& copy : model.recipe().copies) {
    if (!model.scope().holds(copy.when)) continue;
    copies.push_back({model.respelled(text(copy.hf)), model.respelled(text(copy.of)), text(copy.say)});
  }
  return copies;
}

// A copy is dropped only if it is one. This is the only data that a translation reads.
void require_true_copies(const Tree& found, BoundRecipe& model) {
  for (const CopyNames& copy : copies_of(model)) {
    for (const Leaf& leaf : found) {
      if (join(leaf.path) != copy.name || same_values(leaf.tensor, model.tensors().at(copy.original)))
        continue;
      throw advise({Error::Kind::kMismatch, fmt::format("{} differs from {}, which it should repeat",
                                                        printable(copy.name), printable(copy.original))},
                   "", printable(copy.advice));
    }
  }
}

std::string folding_note(std::span<const Mapping> mappings, const Tensors& flat, bool exporting) {
  std::int64_t exact = 0;
  std::int64_t rounded = 0;
  for (const Mapping& mapping : mappings) {
    if (mapping.folds()) ++(size_of(flat.at(mapping.maxtext[0]).dtype()) < 4 ? rounded : exact);
  }
  if (exporting && rounded > 0) {
    return fmt::format(
        "MaxText folds a scale or an offset into {}, and this checkpoint holds them rounded to 16 bits: they "
        "come back as closely as that rounding allows, which may not be bit for bit",
        counted(rounded, "weight"));
  }
  if (exporting || exact == 0) return "";
  return fmt::format(
      "MaxText folds a scale or an offset into {}, which are stored as float32 to keep them from being "
      "rounded",
      counted(exact, "weight"));
}

void add_notes(BoundRecipe& model, std::string folding, Converted& out) {
  if (!folding.empty()) out.notes.push_back(std::move(folding));
  append(out.notes, model.messages(model.recipe().notes));
}

}  // namespace

std::optional<DType> requested_dtype(const std::string& name) {
  if (name.empty()) return std::nullopt;
  if (name == "bf16") return DType::kBfloat16;
  if (name == "fp16" || name == "f16") return DType::kFloat16;
  if (name == "fp32" || name == "f32") return DType::kFloat32;
  const std::optional<DType> dtype = find_dtype(name);
  if (dtype && is_wide_float(*dtype) && dtype != DType::kFloat64) return dtype;
  throw invalid("--dtype is bfloat16, float16 or float32, not {}", printable(name));
}

bool same_values(const Tensor& a, const Tensor& b) {
  if (a.shape() != b.shape() || !is_wide_float(a.dtype())) return false;
  if (a.dtype() != b.dtype()) return same_values(cast(a, DType::kFloat32), cast(b, DType::kFloat32));
  const Grid slabs{a.shape(), slab_shape(a.shape(), kMiB)};
  std::vector<std::byte> left(volume(slabs.cell) * size_of(a.dtype()));
  std::vector<std::byte> right(left.size());
  for (std::int64_t slab = 0; slab < slabs.size(); ++slab) {
    read_box(a, slabs.box(slab), left.data());
    read_box(b, slabs.box(slab), right.data());
    if (std::memcmp(left.data(), right.data(), left.size()) != 0) return false;
  }
  return true;
}

DType nominal_dtype(const BoundRecipe& model) {
  return stated_dtype(model.config()).value_or(DType::kBfloat16);
}

void dequantize_weights(const Value& quantization, Converted& out) {
  Dequantized dequantized = dequantize_tree(std::move(out.tree), quantization);
  out.tree = std::move(dequantized.tree);
  append(out.left_out, std::move(dequantized.left_out));
  append(out.notes, std::move(dequantized.notes));
}

Tree sift_hf(Tree tree, ResolvedModel& resolved, Converted& out) {
  BoundRecipe& model = resolved.model;
  model.bind_tensors(tree);
  model.check_refusals(tree, Naming::kHuggingFace);
  // Working out thousands of layers takes seconds, which the diagnosis is not worth.
  if (const std::int64_t layers = model.plan().layers;
      layers > std::max<std::int64_t>(std::ssize(tree), 1000)) {
    throw Error(Error::Kind::kMismatch,
                fmt::format("it has only {}, but its config has {}", counted(std::ssize(tree), "tensor"),
                            counted(layers, "layer")));
  }
  append(out.left_out, model.leave_out(tree, Naming::kHuggingFace));
  model.bind_tensors({});  // Frees the names before the next index of them is made.
  out.tree = std::move(tree);
  dequantize_weights(resolved.quantization, out);
  model.bind_tensors(out.tree);
  model.detect_choices();

  Tree copies;
  for (const CopyNames& copy : copies_of(model)) {
    const auto leaf = std::ranges::find(out.tree, Path{{copy.name}}, &Leaf::path);
    if (leaf == out.tree.end() || !leaf->tensor) continue;
    if (!model.tensors().contains(copy.original)) {
      out.notes.push_back(fmt::format("{} stands in for {}, which it repeats", printable(copy.name),
                                      printable(copy.original)));
      leaf->path = {{copy.original}};
      model.bind_tensors(out.tree);
      continue;
    }
    out.left_out.push_back({copy.name, "a copy of " + printable(copy.original)});
    copies.push_back(std::move(*leaf));
    out.tree.erase(leaf);
  }
  return copies;
}

void sift_maxtext(Unwrapped unwrapped, const ConversionRecord& record, BoundRecipe& model, Converted& out) {
  const bool applies = record.family == model.recipe().name;
  model.scope().set("is_maxtext", true);
  model.scope().set("recorded", applies);
  model.scope().set("complete", applies && record.complete);
  if (applies && record.multimodal) model.scope().set("multimodal", true);
  for (const Choice& choice : model.recipe().choices) {
    if (applies && record.choices.contains(choice.name)) model.choose(choice, record.choices.at(choice.name));
  }
  append(out.left_out, std::move(unwrapped.left_out));
  append(out.notes, std::move(unwrapped.notes));
  out.tree = std::move(unwrapped.weights);
  model.bind_tensors(out.tree);
  model.check_refusals(out.tree, Naming::kMaxText);
  append(out.left_out, model.leave_out(out.tree, Naming::kMaxText));
}

ConversionRecord import_weights(Tree tree, ResolvedModel& resolved, std::optional<DType> dtype,
                                Converted& out) {
  BoundRecipe& model = resolved.model;
  const std::size_t left_out_before = out.left_out.size();
  const Tree copies = sift_hf(std::move(tree), resolved, out);
  const std::vector<Mapping> mappings = model.mappings();
  require_match(out.tree, expected_hf(mappings, nominal_dtype(model)), kMismatchSubject);
  out.tree.clear();
  Mapped mapped = to_maxtext(mappings, model.tensors(), dtype);
  require_true_copies(copies, model);
  out.tree = std::move(mapped.tree);
  model.bind_tensors(out.tree);
  add_notes(model, dtype ? "" : folding_note(mappings, model.tensors(), false), out);

  return {.family = model.recipe().name,
          .user_recipe = resolved.user_recipe,
          .choices = model.choices(),
          .multimodal = model.scope().variable("multimodal", "").is_true(),
          .complete = out.left_out.size() == left_out_before + copies.size(),
          .had_copies = !copies.empty(),
          .dtype = mapped.source_dtype,
          .odd_dtypes = std::move(mapped.odd_dtypes)};
}

void export_weights(Unwrapped unwrapped, const ConversionRecord& record, ResolvedModel& resolved,
                    std::optional<DType> dtype, Converted& out) {
  BoundRecipe& model = resolved.model;
  model.scope().set("exporting", true);
  sift_maxtext(std::move(unwrapped), record, model, out);
  FlatTree flat = flatten_layers(std::move(out.tree), model.plan());
  append(out.notes, std::move(flat.notes));
  model.bind_tensors(flat.tree);
  append(out.notes, model.prepare_export());

  const std::vector<Mapping> mappings = model.mappings();
  require_match(flat.tree, expected_maxtext(mappings, nominal_dtype(model)), kMismatchSubject);
  for (const Mapping& mapping : mappings) static_cast<void>(mapping.hf_shape(0));  // Checks a stack's axis.
  Mapped mapped = to_hf(mappings, model.tensors(), dtype, record.odd_dtypes);
  out.tree = std::move(mapped.tree);
  for (const CopyNames& copy : record.had_copies ? copies_of(model) : std::vector<CopyNames>()) {
    const auto original = std::ranges::find(out.tree, Path{{copy.original}}, &Leaf::path);
    if (original != out.tree.end()) out.tree.push_back({{{copy.name}}, original->tensor});
  }
  append(out.left_out, cut_padding(mappings, flat.tree));
  add_notes(model, folding_note(mappings, model.tensors(), true), out);
  restate_config(resolved.config_text, model.config(), dtype.value_or(mapped.source_dtype),
                 resolved.config_is_carried ? record.dtype : std::nullopt, out);
}

std::vector<LeftOut> cut_padding(std::span<const Mapping> mappings, Tree& flat) {
  std::vector<LeftOut> cut;
  for (const Mapping& mapping : mappings) {
    for (std::size_t part = 0; mapping.padded > 0 && part < mapping.maxtext.size(); ++part) {
      const std::int64_t rows = shape_of(mapping.rule->axes.maxtext[part], mapping.sizes)[0];
      const auto leaf = std::ranges::find(flat, parse_path(mapping.maxtext[part]), &Leaf::path);
      if (mapping.padded <= rows || leaf == flat.end()) continue;
      leaf->tensor = slice(leaf->tensor, 0, 0, rows);
      cut.push_back({fmt::format("{}[{}:{}]", mapping.maxtext[part], rows, mapping.padded),
                     fmt::format("padding past the {} of the config", counted(rows, "row"))});
    }
  }
  return cut;
}

void restate_config(const std::string& text, Value config, DType dtype, std::optional<DType> came_with,
                    Converted& out) {
  if (!quantization_of(config).is_null()) {
    config = without_quantization(config);
    out.notes.emplace_back("config.json has no quantization_config now, since the weights are not packed");
  }
  const std::optional<DType> stated = stated_dtype(config);
  if (stated && stated != dtype && came_with != dtype) {
    config = with_dtype(config, dtype);
    out.notes.push_back(
        fmt::format("config.json now states the dtype {}, which the weights have", name_of(dtype)));
  }
  out.config = config == parse_config(text, "the config") ? text : config_text(config);
}

}  // namespace tensorferry
