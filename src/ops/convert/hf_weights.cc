#include "ops/convert/hf_weights.h"

#include <xxhash.h>

#include <algorithm>

#include "core/parallel.h"
#include "core/text.h"
#include "engine/budget.h"
#include "engine/fill.h"
#include "ops/convert/checked_units.h"
#include "store/scratch.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kScannedAtOnce = 16 * kMiB;

std::string digest_of_types(const Tree& tree) {
  std::string types;
  for (const Leaf& leaf : tree)
    types += fmt::format("{} {}\n", join(leaf.path), format_type(leaf.tensor.dtype(), leaf.tensor.shape()));
  return std::to_string(XXH3_64bits(types.data(), types.size()));
}

}  // namespace

HfWeights::HfWeights(std::unique_ptr<LiveTree> source, ConvertOptions options)
    : source_(std::move(source)), allows_nan_(options.model.allow.nan) {
  options.to = Target::kHuggingFace;
  resources_ = options.resources = source_->for_engine(options.resources);
  source_->run([&] {
    resources_.scratch = scratch_folder(resources_.scratch);
    Checkpoint model = base_or_itself(source_->checkpoint(), options);
    converted_ = translate(std::move(model), options, source_->as_adapter_of(options));
  });
  std::erase_if(converted_.tree, [](const Leaf& leaf) { return !leaf.tensor; });
  std::ranges::sort(converted_.tree, natural_less, [](const Leaf& leaf) { return join(leaf.path); });
  source_->require_agreement(digest_of_types(converted_.tree), "the names, dtypes or shapes of the weights");
}

void HfWeights::read(std::size_t index, MutableBytes buffer, const std::atomic<bool>* cancel) {
  const Leaf& leaf = converted_.tree.at(index);
  resources_.cancel = cancel;
  source_->run([&] {
    fill({{&leaf, whole(leaf.tensor.shape()), buffer}}, resources_);
    if (allows_nan_) return;
    parallel_for(ceil_div(std::ssize(buffer), kScannedAtOnce), budget_of(resources_).threads,
                 [&](std::size_t i) {
                   const Bytes rest = buffer.subspan(i * kScannedAtOnce);
                   require_finite(join(leaf.path), leaf.tensor,
                                  rest.first(std::min(kScannedAtOnce, std::ssize(rest))));
                 });
  });
}

}  // namespace tensorferry
