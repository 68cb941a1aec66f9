#include "tensorferry/inspect.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <cmath>

#include "core/error.h"
#include "core/stop.h"
#include "core/text.h"
#include "engine/run.h"
#include "engine/slab_sink.h"
#include "engine/statistics.h"
#include "format/any/open.h"
#include "kernel/values.h"
#include "lora/adapter.h"
#include "weights/by_layer.h"

namespace tensorferry {
namespace {

class DigestSink final : public SlabSink {
 public:
  DigestSink(std::vector<Tensor> tensors, std::vector<TensorInfo>& infos)
      : SlabSink(std::move(tensors), 1), infos_(infos) {
    start();
  }

  [[nodiscard]] int writers() const override { return 1; }
  [[nodiscard]] bool is_ordered() const override { return true; }

  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    clear_unused_bits(buffer, tensors()[unit(number).segments.front().tensor].dtype());
    return buffer;
  }

  void write(std::int64_t number, Bytes bytes) override {
    close_before(unit(number).segments.front().tensor);
    EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
  }

  // Tensors with no elements have no units, and are closed along with the others.
  void close_before(std::size_t tensor) {
    for (; current_ < tensor; ++current_) {
      std::array<unsigned char, 32> digest{};
      EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr);
      infos_[current_].sha256 = fmt::format("{:02x}", fmt::join(digest, ""));
      start();
    }
  }

 private:
  void start() {
    if (EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) != 1)
      throw invalid("OpenSSL has no SHA-256");
  }

  std::vector<TensorInfo>& infos_;
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
  std::size_t current_ = 0;
};

struct Tally {
  Magnitudes magnitudes;
  std::int64_t values = 0;

  void add(const Magnitudes& more, const Tensor& tensor) {
    magnitudes += more;
    values += volume(tensor.shape());
  }

  [[nodiscard]] Statistics statistics() const {
    const auto& [squares, largest, zeros, nan, inf] = magnitudes;
    const auto finite = static_cast<double>(std::max<std::int64_t>(values - nan - inf, 1));
    return {std::sqrt(squares / finite), largest, zeros, nan, inf, values};
  }
};

std::vector<LayerStatistics> listed_by_layer(const std::map<std::int64_t, Tally>& layers) {
  return mapped(layers, [](const auto& each) {
    return LayerStatistics{each.second.statistics(), each.first};
  });
}

// `pieces` are the `tensors` of the report, with each layer of a scanned one on its own.
void add_statistics(const std::vector<Tensor>& tensors, Tree pieces, const Resources& resources,
                    InspectReport& report) {
  std::erase_if(pieces, [](const Leaf& leaf) { return !leaf.tensor; });
  const std::vector<Magnitudes> measured = measure_tensors(tensors_of(pieces), resources);
  std::map<const Source*, std::vector<std::size_t>> pieces_of;
  for (std::size_t i = 0; i < pieces.size(); ++i) pieces_of[&source_of(pieces[i].tensor)].push_back(i);
  std::map<std::int64_t, Tally> model_layers;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    Tally all;
    std::map<std::int64_t, Tally> layers;
    for (const std::size_t piece : pieces_of[&source_of(tensors[i])]) {
      const Leaf& leaf = pieces[piece];
      all.add(measured[piece], leaf.tensor);
      const std::optional<std::int64_t> layer = decoder_layer_of(leaf.path);
      if (layer && leaf.tensor.rank() < tensors[i].rank()) layers[*layer].add(measured[piece], leaf.tensor);
      if (layer && is_layer_weight(leaf)) model_layers[*layer].add(measured[piece], leaf.tensor);
    }
    report.tensors[i].stats = all.statistics();
    report.tensors[i].layers = listed_by_layer(layers);
  }
  report.layers = listed_by_layer(model_layers);
}

const char* format_name(const Checkpoint& checkpoint) {
  if (checkpoint.format == Checkpoint::Format::kOrbax)
    return checkpoint.has_bare_arrays ? "tensorstore" : "orbax";
  return checkpoint.format == Checkpoint::Format::kHuggingFace ? "hf" : "safetensors";
}

}  // namespace

InspectReport inspect(const std::string& checkpoint, const InspectOptions& options) {
  const StopScope stop(options.resources.cancel);
  Checkpoint opened = open_checkpoint(checkpoint, options.selection);
  const std::optional<ResolvedModel> resolved = model_if_known(opened, options.model);
  InspectReport report{opened.location.path,
                       format_name(opened),
                       opened.step,
                       opened.item,
                       resolved ? resolved->model.recipe().name : "",
                       layout_of(opened.tree)};
  report.notes = opened.notes;
  if (opened.is_whole_step && !opened.other_items.empty())
    report.notes.push_back("other items of this step: " + listed(opened.other_items));
  if (const Library* library = library_of(opened.tree))
    report.notes.push_back("it has the names of " + library->title);
  report.adapter = lora::info_of(opened, report.notes);
  Tree pieces = options.stats ? layer_by_layer(opened.tree, resolved).value_or(opened.tree) : Tree();
  std::vector<Tensor> tensors;
  for (Leaf& leaf : opened.tree) {
    std::string name = join(leaf.path);
    auto keys = mapped(std::exchange(leaf.path, {}), [](Key& key) { return std::move(key.text); });
    if (!leaf.tensor) {
      report.other.push_back({std::move(name), std::move(keys), kind_name(leaf.kind), leaf.text});
      continue;
    }
    const Shape& shape = leaf.tensor.shape();
    report.tensors.push_back({std::move(name),
                              std::move(keys),
                              std::string(name_of(leaf.tensor.dtype())),
                              {shape.begin(), shape.end()},
                              {},
                              leaf.text});
    report.parameters += volume(shape);
    report.bytes += leaf.tensor.bytes();
    tensors.push_back(leaf.tensor);
  }
  if (options.digest || options.stats) append(report.notes, survey(tensors));
  if (options.stats) add_statistics(tensors, std::move(pieces), options.resources, report);
  if (!options.digest) return report;

  DigestSink sink(std::move(tensors), report.tensors);
  run(sink, make_plan(sink, options.resources), options.resources);
  sink.close_before(report.tensors.size());
  return report;
}

}  // namespace tensorferry
